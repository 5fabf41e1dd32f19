#include "fuzz/mistakes.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <sstream>
#include <utility>

#include "fuzz/trials.h"

namespace trunkline::test {
namespace {

using std::int64_t;

constexpr const char* kArguments =
    " q k_cache v_cache q_rope k_rope_cache k v k_rope rotary rotary_cos rotary_sin positions"
    " rotated_q out lse block_table seq_lens cu_seqlens_q cu_seqlens_k page_indptr seqused_q"
    " left_pad batch_index window num_splits sm_margin capacity workspace sink_tokens"
    " attention_chunk scale softcap alibi_slopes sink_logits tree_mask q_scale k_scale v_scale"
    " dropout d_out d_lse d_q d_k d_v d_sink_logits sequence sequences counts sources tokens"
    " length pages layers kv_heads head_dim v_dim page_size dtype ";

/// Whether its elements can be read.
bool is_sound(const View& view) {
  if (view.rank < 0 || view.rank > View::kMaxRank || is_vast(view)) return false;
  const auto shape = std::span(view.shape).first(view.rank);
  return view.data != nullptr &&
         reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0 &&
         std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size > 0; });
}

void advance(View& view, int64_t bytes) {
  view.data = static_cast<const std::byte*>(view.data) + bytes;
}

void assign(View* to, const View& view) { *to = view; }
void assign(MutableView* to, const View& view) {
  *to = {
      const_cast<void*>(view.data), view.dtype, view.device, view.rank, view.shape, view.strides};
}

std::vector<std::optional<View>*> optional_arrays(Batch& batch) {
  return {&batch.cu_seqlens_q, &batch.page_indptr, &batch.cu_seqlens_k,
          &batch.seqused_q,    &batch.left_pad,    &batch.batch_index};
}

std::vector<View*> index_arrays(Batch& batch) {
  std::vector<View*> all{&batch.block_table, &batch.seq_lens};
  for (std::optional<View>* view : optional_arrays(batch)) {
    if (*view) all.push_back(&**view);
  }
  return all;
}

}  // namespace

bool is_refused(const std::function<void()>& call) {
  try {
    call();
    return false;
  } catch (const std::invalid_argument& error) {
    // The first sentence only, since a remedy may mention anything.
    const std::string message = error.what();
    std::string letters = message.substr(0, message.find(". "));
    std::replace_if(
        letters.begin(), letters.end(), [](char c) { return std::isalnum(c) == 0 && c != '_'; },
        ' ');
    std::istringstream words(letters);
    for (std::string word; words >> word;) {
      if (std::string_view(kArguments).find(' ' + word + ' ') != std::string::npos) return true;
    }
    throw Finding("this names no argument: " + message);
  }
}

int64_t wild_number(Dice& dice) {
  return dice.among<int64_t>({-1, -2, (1 << 30) + 1, INT32_MAX - 1, INT32_MAX, INT32_MIN,
                              (int64_t{1} << 32) + 1, INT64_MAX, INT64_MIN});
}

Mistakes::Mistakes(Dice& dice, Arguments& call, std::vector<Array> arrays)
    : dice_(dice), call_(call), arrays_(std::move(arrays)) {}

void Mistakes::make() {
  for (int count = dice_.among({1, 1, 2, 3}); count > 0; --count) {
    (this->*dice_.among({&Mistakes::change_an_option, &Mistakes::change_an_entry,
                         &Mistakes::change_an_entry, &Mistakes::add_or_drop_an_array,
                         &Mistakes::change_views, &Mistakes::change_views,
                         &Mistakes::change_views}))();
  }
  for (const Array& array : arrays_) before_.push_back(array.clone());
}

bool Mistakes::nothing_was_written() const {
  return std::ranges::equal(arrays_, before_, {}, &Array::bytes, &Array::bytes);
}

void Mistakes::undo_writes() const {
  for (std::size_t i = 0; i < arrays_.size(); ++i) arrays_[i].assign(before_[i]);
}

std::vector<Mistakes::Target> Mistakes::targets() const {
  Inputs& inputs = call_.inputs;
  RunOptions& run = call_.run;
  std::vector<Target> all{&inputs.q, &inputs.k_cache, &inputs.v_cache};
  const auto add = [&](auto& view) {
    if (view) all.emplace_back(&*view);
  };
  if (inputs.rope) all.insert(all.end(), {&inputs.rope->q, &inputs.rope->k_cache});
  if (auto& appended = inputs.appended) {
    all.insert(all.end(), {&appended->k, &appended->v});
    add(appended->k_rope);
    add(appended->rotated_q);
    if (auto& rotary = appended->rotary) {
      all.insert(all.end(), {&rotary->cos, &rotary->sin});
      add(rotary->positions);
    }
  }
  for (View* view : index_arrays(call_.batch)) all.emplace_back(view);
  for (auto* view : {&run.alibi_slopes, &run.sink_logits, &run.tree_mask}) add(*view);
  for (Scale* scale : {&run.q_scale, &run.k_scale, &run.v_scale}) {
    if (View* view = std::get_if<View>(scale)) all.emplace_back(view);
  }
  all.insert(all.end(), others_.begin(), others_.end());
  return all;
}

void Mistakes::change_an_option() {
  PlanOptions& plan = call_.plan;
  RunOptions& run = call_.run;
  const auto count = [&] { return dice_.one_in(2) ? wild_number(dice_) : dice_.between(0, 300); };
  // A huge factor that is still finite would be accepted, and leave only rounding to compare.
  const double real = dice_.among<double>({0, -0.5, 0.25, 1, 1e39, -INFINITY, NAN});
  // clang-format off
  switch (dice_.below(14)) {
    case 0: plan.window = {count(), count()}; break;
    case 1: plan.num_splits = static_cast<int>(count()); break;
    case 2: plan.sm_margin = static_cast<int>(count()); break;
    case 3: plan.sink_tokens = count(); break;
    case 4: plan.attention_chunk = count(); break;
    case 5: plan.capacity = Capacity{count(), count()}; break;
    case 6: plan.capacity = Capacity{count(), count(), count()}; break;
    case 7: plan.batch_invariant = !plan.batch_invariant; break;
    case 8: plan.causal = !plan.causal; break;
    case 9: run.scale = real; break;
    case 10: run.softcap = real; break;
    case 11: run.dropout.probability = real; break;
    case 12: *dice_.among({&run.q_scale, &run.k_scale, &run.v_scale}) = real; break;
    default: plan.share = false;
  }
  // clang-format on
}

void Mistakes::change_an_entry() {
  const std::vector<View*> all = index_arrays(call_.batch);
  View entry = *all[dice_.below(std::ssize(all))];
  if (!is_sound(entry)) return;
  for (int axis = 0; axis < entry.rank; ++axis) {
    advance(entry, dice_.below(entry.shape[axis]) * entry.strides[axis] * size_of(entry.dtype));
  }
  const auto change = [&]<class Integer>(Integer* value) {
    const auto near =
        static_cast<int64_t>(static_cast<std::uint64_t>(*value) + dice_.between(-2, 2));
    *value = static_cast<Integer>(
        dice_.among<int64_t>({wild_number(dice_), near, near, dice_.below(9)}));
  };
  void* data = const_cast<void*>(entry.data);
  if (entry.dtype == DType::int32) change(static_cast<std::int32_t*>(data));
  if (entry.dtype == DType::int64) change(static_cast<int64_t*>(data));
}

void Mistakes::add_or_drop_an_array() {
  Batch& batch = call_.batch;
  if (dice_.one_in(4)) {
    *dice_.among({&batch.block_table, &batch.seq_lens}) = {};
    return;
  }
  const auto all = optional_arrays(batch);
  std::optional<View>& view = *all[dice_.below(std::ssize(all))];
  if (view) return view.reset();
  const int64_t requests = is_sound(batch.seq_lens) ? batch.seq_lens.shape[0] : dice_.below(4);
  std::vector<double> values(requests + dice_.below(2));
  const int step = dice_.below(3);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i * step);
  view = arrays_.emplace_back(Array::of(DType::int32, {std::ssize(values)}, values)).on({});
}

/// Neighbours such as K and V often get the same change, since either alone would be refused.
void Mistakes::change_views() {
  const std::vector<Target> all = targets();
  const auto read = [](const Target& target) {
    return std::visit([](const auto* view) { return View(*view); }, target);
  };
  const int first = dice_.below(std::ssize(all));
  const int end = std::min(first + dice_.among({1, 1, 2, 3}), static_cast<int>(all.size()));
  const Target& other = all[dice_.below(std::ssize(all))];
  const bool is_aliased = dice_.one_in(8);
  std::array<std::uint8_t, 8> script{};
  for (std::uint8_t& byte : script) byte = dice_.below(256);
  for (int i = first; i < end; ++i) {
    View view = read(is_aliased ? other : all[i]);
    Dice same(script);
    if (!is_aliased && is_sound(view)) change(view, same);
    std::visit([&](auto* target) { assign(target, view); }, all[i]);
  }
}

void Mistakes::change(View& view, Dice& dice) {
  const int kind = dice.below(13);
  const int axis = dice.below(View::kMaxRank) % std::max(view.rank, 1);
  int64_t& size = view.shape[axis];
  int64_t& stride = view.strides[axis];
  if (kind < 2 || view.rank == 0) {
    view = replacement(view, axis, dice);
  } else if (kind == 2) {
    size = dice.below(size);
  } else if (kind == 3) {
    const int other = dice.below(view.rank);
    std::swap(size, view.shape[other]);
    std::swap(stride, view.strides[other]);
  } else if (kind == 4) {
    advance(view, (size - 1) * stride * size_of(view.dtype));
    stride = size == 1 ? stride : -stride;
  } else if (kind == 5) {
    stride = 0;
    size += dice.below(3);
  } else if (kind == 6) {
    stride = 0;
    size = wild_number(dice);
  } else if (kind == 7) {  // the stride of a single element leads nowhere
    size = 1;
    stride = wild_number(dice);
  } else if (kind == 8) {
    view.rank = dice.among({view.rank - 1, view.rank - 1, -1, 5});
  } else if (kind == 9 && view.rank < View::kMaxRank) {
    std::shift_right(view.shape.begin() + axis, view.shape.end(), 1);
    std::shift_right(view.strides.begin() + axis, view.strides.end(), 1);
    size = 1;
    ++view.rank;
  } else if (kind == 10 && size_of(view.dtype) > 1) {
    advance(view, 1);
  } else if (kind == 11 && !std::exchange(has_moved_one_, true)) {  // all would be no mistake
    view.device = Device::cuda();
  } else {
    view.data = nullptr;
  }
}

View Mistakes::replacement(const View& view, int axis, Dice& dice) {
  Shape shape(view.shape.begin(), view.shape.begin() + view.rank);
  if (view.rank > 0) shape[axis] += dice.among({0, 0, 1, 8});
  const auto any = static_cast<DType>(dice.between(0, static_cast<int>(DType::boolean)));
  const auto layout = static_cast<Layout>(dice.between(0, static_cast<int>(Layout::odd_strides)));
  const DType dtype = dice.one_in(2) ? any : view.dtype;
  return arrays_.emplace_back(resized(copy_of(view, view.rank), dtype, shape, layout)).on({});
}

}  // namespace trunkline::test
