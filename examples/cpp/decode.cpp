// Paged attention with Llama 3 8B's heads, from a bundle and without Python. It appends the new tokens to a cache,
// attends, checks the result and times the call. docs/export.md says how to build it.
//
//   decode [sequences] [keys of each] [new tokens of each]
#include <attn_tune.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "device.h"

using Half = _Float16;
constexpr int64_t kHeads = 32, kKvHeads = 8, kDim = 128, kPageSize = 16;
constexpr int kCalls = 10, kPasses = 9;

void check(int status) {
  if (status) throw std::runtime_error(attn_tune_error());
}

// Values on the host, and their copy on the device.
template <typename T>
struct Array {
  std::vector<int64_t> shape;
  std::vector<T> host;
  DLTensor tensor{};

  template <typename Fill>
  Array(std::vector<int64_t> extents, Fill value_at) : shape(std::move(extents)) {
    host.resize(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>()));
    for (size_t i = 0; i < host.size(); i++) host[i] = value_at(i);
    const DLDataType dtype{std::is_integral_v<T> ? kDLInt : kDLFloat, 8 * sizeof(T), 1};
    tensor = {allocate(host.size() * sizeof(T)), kDevice, int(shape.size()), dtype, shape.data()};
    copy(tensor.data, host.data(), host.size() * sizeof(T));
  }
  Array(const Array &) = delete;
  ~Array() { release(tensor.data); }

  void download() { copy(host.data(), tensor.data, host.size() * sizeof(T)); }
};

// The relative error of one row of the output, whose keys and values are given by position.
template <typename Rows>
double error_of(const Half *q, const Half *out, int64_t keys, Rows key_and_value) {
  std::vector<double> sums(kDim);
  double total = 0, error = 0, norm = 0;
  for (int64_t position = 0; position < keys; position++) {
    const auto [k, v] = key_and_value(position);
    const auto product = [](Half a, Half b) { return double(a) * double(b); };
    const double weight = std::exp(std::inner_product(q, q + kDim, k, 0.0, std::plus<>(), product) / std::sqrt(kDim));
    total += weight;
    for (int i = 0; i < kDim; i++) sums[i] += weight * double(v[i]);
  }
  for (int i = 0; i < kDim; i++) {
    error += std::pow(sums[i] / total - double(out[i]), 2);
    norm += std::pow(sums[i] / total, 2);
  }
  return std::sqrt(error / norm);
}

void run(int64_t batch, int64_t kv_len, int64_t q_len) {
  size_t scratch_bytes;
  check(attn_tune_scratch_bytes(kDevice, &scratch_bytes));
  void *scratch = allocate(scratch_bytes);
  check(attn_tune_prepare_scratch(kDevice, scratch, stream()));

  const int64_t pages_each = (kv_len + kPageSize - 1) / kPageSize, pages = batch * pages_each, tokens = batch * q_len;
  std::mt19937 random;
  std::vector<Half> normal(1000003);
  for (Half &value : normal) value = Half(std::normal_distribution<float>()(random));
  const auto noise_from = [&](size_t first) {
    return [&, first](size_t i) { return normal[(first + i) % normal.size()]; };
  };
  std::vector<int32_t> shuffled(pages);
  std::iota(shuffled.begin(), shuffled.end(), 0);
  std::shuffle(shuffled.begin(), shuffled.end(), random);
  const auto slot = [&](int64_t sequence, int64_t position) {
    return shuffled[sequence * pages_each + position / kPageSize] * kPageSize + position % kPageSize;
  };

  Array<Half> q({tokens, kHeads, kDim}, noise_from(0)), out({tokens, kHeads, kDim}, [](size_t) { return Half(NAN); });
  Array<Half> k({tokens, kKvHeads, kDim}, noise_from(1001)), v({tokens, kKvHeads, kDim}, noise_from(2003));
  Array<Half> k_pages({pages, kPageSize, kKvHeads, kDim}, noise_from(3001));
  Array<Half> v_pages({pages, kPageSize, kKvHeads, kDim}, noise_from(4001));
  Array<int32_t> page_table({batch, pages_each}, [&](size_t i) { return shuffled[i]; });
  Array<int32_t> kv_lens({batch}, [&](size_t) { return kv_len; });
  Array<int32_t> q_indptr({batch + 1}, [&](size_t i) { return i * q_len; });
  Array<int64_t> slots({tokens}, [&](size_t i) { return slot(i / q_len, kv_len - q_len + i % q_len); });

  AttnTuneCall append{};
  append.k = &k.tensor, append.v = &v.tensor, append.slots = &slots.tensor;
  append.k_pages = &k_pages.tensor, append.v_pages = &v_pages.tensor;
  append.stream = stream();
  check(attn_tune_append_kv(&append));

  AttnTuneCall call{};
  call.q = &q.tensor, call.k = &k_pages.tensor, call.v = &v_pages.tensor, call.out = &out.tensor;
  call.page_table = &page_table.tensor, call.kv_lens = &kv_lens.tensor;
  call.q_indptr = q_len > 1 ? &q_indptr.tensor : nullptr;
  call.causal = true;
  call.scratch = scratch, call.stream = stream();
  check(attn_tune_attention(&call));

  out.download();
  for (int64_t sequence = 0; sequence < batch; sequence++) {  // its last query, in one head
    const int64_t head = sequence % kHeads, row = (((sequence + 1) * q_len - 1) * kHeads + head) * kDim;
    const double error = error_of(&q.host[row], &out.host[row], kv_len, [&](int64_t position) {
      const bool is_new = position >= kv_len - q_len;
      const int64_t token = is_new ? (sequence + 1) * q_len - (kv_len - position) : slot(sequence, position);
      const int64_t at = (token * kKvHeads + head / (kHeads / kKvHeads)) * kDim;
      return std::pair(&(is_new ? k : k_pages).host[at], &(is_new ? v : v_pages).host[at]);
    });
    if (!(error < 2e-3)) throw std::runtime_error("the result is wrong");
  }

  const auto pass_us = timer_us([&] {
    for (int i = 0; i < kCalls; i++) check(attn_tune_attention(&call));
  });
  std::vector<double> times(kPasses);
  std::generate(times.begin(), times.end(), pass_us);
  std::sort(times.begin(), times.end());
  const char *config;
  check(attn_tune_lookup(&call, &config));
  std::printf("{\"config\": \"%s\", \"time_us\": %.3f}\n", config, times[kPasses / 2] / kCalls);
  release(scratch);
}

int main(int argc, char **argv) try {
  const auto argument = [&](int i, int64_t usual) { return i < argc ? std::atoll(argv[i]) : usual; };
  const int64_t batch = argument(1, 4), kv_len = argument(2, 300), q_len = argument(3, 1);
  if (batch < 1 || q_len < 1 || kv_len < q_len) throw std::runtime_error("usage: decode [sequences] [keys] [new]");
  run(batch, kv_len, q_len);
} catch (const std::exception &error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
