// Random changes to the arguments of a call.
#pragma once

#include <variant>
#include <vector>

#include "fuzz/reading.h"
#include "support/dice.h"

namespace trunkline::test {

/// One that no count, length or index may be.
std::int64_t wild_number(Dice& dice);

/// Nobody can check how much memory lies behind a pointer, so a changed view claims only memory
/// that exists, or else is malformed in a way that can be seen.
class Mistakes {
 public:
  /// `arrays` are all that the call could write to.
  Mistakes(Dice& dice, Arguments& call, std::vector<Array> arrays);

  /// Adds a view that is no part of the `Arguments`.
  void include(std::variant<View*, MutableView*> view) { others_.push_back(view); }

  /// Makes a few, and notes what the arrays then hold.
  void make();

  bool nothing_was_written() const;
  void undo_writes() const;

 private:
  using Target = std::variant<View*, MutableView*>;

  std::vector<Target> targets() const;
  void change_an_option();
  void change_an_entry();
  void add_or_drop_an_array();
  void change_views();
  void change(View& view, Dice& dice);
  View replacement(const View& view, int axis, Dice& dice);

  Dice& dice_;
  Arguments& call_;
  std::vector<Target> others_;
  std::vector<Array> arrays_;
  std::vector<Array> before_;
  bool has_moved_one_ = false;
};

}  // namespace trunkline::test
