/* The calls of a bundle that attn-tune exported. They choose among its kernels as the Python calls do.
 *
 * Each returns 0, or else -1, and then attn_tune_error() says why. All are thread-safe. On a GPU none waits for the
 * device or allocates, so they can be captured in a CUDA graph.
 */
#ifndef ATTN_TUNE_H
#define ATTN_TUNE_H

#include <dlpack/dlpack.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The arguments and options of the Python calls. Start from all zeros: null and 0 mean absent. */
typedef struct {
  /* With a page_table the call is paged_attention, with a kv_indptr varlen_attention, and otherwise attention. */
  const DLTensor *q, *k, *v, *out, *lse;
  const DLTensor *q_indptr, *kv_indptr, *page_table, *page_indptr, *kv_lens, *kv_starts, *kv_ends;
  const DLTensor *sinks, *alibi_slopes, *mask, *mask_lens;
  const DLTensor *rope_turns, *q_positions, *kv_offsets;
  const DLTensor *k_scales, *v_scales; /* k_scale and v_scale as tensors */
  const DLTensor *k_pages, *v_pages, *slots; /* only for attn_tune_append_kv */
  float scale, softcap, k_scale, v_scale, rope_factor;
  int32_t window, sink_tokens, max_q_len, max_kv_len;
  bool causal, rope_interleaved;
  bool heads_first; /* kv_layout="HND" */
  void *scratch;    /* prepared, and in use by no call that may run at the same time */
  void *stream;     /* a cudaStream_t */
} AttnTuneCall;

/* Scratch of this size serves every call. Fails if the bundle does not run on the device. */
int attn_tune_scratch_bytes(DLDevice device, size_t *bytes);

/* Once, for device memory of that size at a multiple of 16 bytes. Calls leave it ready for the next. */
int attn_tune_prepare_scratch(DLDevice device, void *scratch, void *stream);

int attn_tune_attention(const AttnTuneCall *call);

/* The family and knobs that attn_tune_attention would run. */
int attn_tune_lookup(const AttnTuneCall *call, const char **config);

/* Writes k and v to k_pages and v_pages at slots. It needs no scratch. */
int attn_tune_append_kv(const AttnTuneCall *call);

/* Of this thread's last call that failed. */
const char *attn_tune_error(void);

#ifdef __cplusplus
}
#endif
#endif
