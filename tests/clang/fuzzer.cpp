// libFuzzer's entry. A `Finding` ends the program, as a sanitizer's report does.
#include "fuzz/trials.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace trunkline::test;
  Dice dice(std::span(data, size));
  dice.among({try_attention, try_attention, try_backward, try_cache})(dice);
  return 0;
}
