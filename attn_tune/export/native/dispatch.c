/* From a call to its spec and shape, to the nearest row of the table, to that row's kernel.
 *
 * It follows runtime/attention.py and runtime/table.py, and the tests compare their choices. Of the tensors it reads
 * only what chooses a kernel, since that kernel checks the rest.
 */
#include <math.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "attn_tune.h"
#include "device.h"

/* All that a kernel may take. */
typedef struct {
  AttnTuneCall call;
  const DLTensor *partials, *counters;
  int32_t units, blocks, partitions, partition_keys;
} Values;

typedef struct {
  const char *name; /* null ends a list */
  enum { TENSOR, INT32, FLOAT32 } kind;
  size_t offset; /* in Values */
} Argument;

typedef struct {
  TVMFFISafeCallType kernel; /* null ends a list */
  const Argument *arguments;
  const char *config;
  double position[4];
  int32_t blocks, partitions, partition_keys;
} Row;

/* Declares Spec, whose fields are all int32_t, with text as an index into WORDS; and for each spec its rows. */
#include "table.inc"

static _Thread_local char last_error[8192];

static void add_text(char *text, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(text + strlen(text), sizeof last_error - strlen(text), format, values);
  va_end(values);
}

int fail_as(const char *kind, const char *format, ...) {
  char message[sizeof last_error];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

/* Takes the raised error for attn_tune_error. */
static int reported(int status) {
  TVMFFIObjectHandle error;
  if (!status) return 0;
  TVMFFIErrorMoveFromRaised(&error);
  const TVMFFIByteArray message = ((TVMFFIErrorCell *)((TVMFFIObject *)error + 1))->message;
  snprintf(last_error, sizeof last_error, "%.*s", (int)message.size, message.data);
  TVMFFIObjectDecRef(error);
  return -1;
}

static int64_t at_least_one(int64_t value) { return value > 1 ? value : 1; }

static int64_t within(int64_t value, int64_t bound) { return bound > 0 && bound < value ? bound : value; }

static int64_t extent(const DLTensor *tensor, int back) { return tensor->shape[tensor->ndim - back]; }

static int64_t stride(const DLTensor *tensor, int back) {
  if (tensor->strides) return tensor->strides[tensor->ndim - back];
  return back == 1 ? 1 : stride(tensor, back - 1) * extent(tensor, back - 1);
}

static uintptr_t address(const DLTensor *tensor) { return (uintptr_t)tensor->data + tensor->byte_offset; }

static int need(const char *name, const DLTensor *tensor, int rank) {
  if (!tensor) return fail("%s is missing", name);
  return tensor->ndim == rank ? 0 : fail("%s has %d axes; in this call it must have %d", name, tensor->ndim, rank);
}

/* A C program may have no better type for bfloat16 and FP8 than unsigned integers. */
static int32_t dtype_of(const DLTensor *tensor) {
  const int code = tensor->dtype.code, bits = tensor->dtype.bits;
  if (code == kDLFloat && (bits == 16 || bits == 32)) return bits == 16 ? WORD_float16 : WORD_float32;
  if (bits == 16 && (code == kDLBfloat || code == kDLUInt)) return WORD_bfloat16;
  if (bits == 8 && (code == kDLFloat8_e4m3fn || code == kDLUInt)) return WORD_float8_e4m3fn;
  return code == kDLBool ? WORD_bool : WORD_unknown;
}

static bool is_aligned(const DLTensor *tensor) {
  uintptr_t starts = address(tensor);
  for (int back = 1; back <= tensor->ndim; back++) {
    if (!extent(tensor, back)) return true;
    if (back > 1 && extent(tensor, back) > 1) starts |= stride(tensor, back) * (tensor->dtype.bits / 8);
  }
  return starts % ALIGNMENT_BYTES == 0;
}

static bool starts_like(const DLTensor *v, const DLTensor *k) {
  for (int back = 1; back <= k->ndim; back++)
    if (stride(v, back) != stride(k, back)) return false;
  return address(v) == address(k);
}

/* The fields that attention and append_kv have in common. */
static Spec cache_spec(const AttnTuneCall *call, const DLTensor *new, const DLTensor *k, const DLTensor *v) {
  const bool paged = call->page_table || call->slots, heads_first = paged && call->heads_first;
  Spec spec = DEFAULT_SPEC;
  spec.kv_heads = extent(k, heads_first ? 3 : 2);
  spec.head_dim = extent(new, 1);
  spec.v_dim = extent(v, 1);
  spec.dtype = dtype_of(new);
  spec.kv_dtype = dtype_of(k) == WORD_float8_e4m3fn ? WORD_float8_e4m3fn : spec.dtype;
  spec.layout = paged ? WORD_paged : call->kv_indptr ? WORD_ragged : WORD_dense;
  if (heads_first) spec.kv_layout = WORD_HND;
  if (paged) spec.page_size = extent(k, heads_first ? 2 : 3);
  return spec;
}

static int attention_spec(const AttnTuneCall *call, Spec *spec) {
  const bool paged = call->page_table, dense = !paged && !call->kv_indptr;
  TRY(need("q", call->q, 3 + dense) || need("out", call->out, 3 + dense));
  TRY(need("k", call->k, 3 + (dense || paged)) || need("v", call->v, 3 + (dense || paged)));
  if (paged) TRY(need("kv_lens", call->kv_lens, 1) || need("page_table", call->page_table, 2 - !!call->page_indptr));
  if (!paged && !dense) TRY(need("q_indptr", call->q_indptr, 1));
  if (call->rope_turns) TRY(need("rope_turns", call->rope_turns, 1));
  if (call->heads_first && !paged) return fail("heads_first was given, but it goes only with pages");
  *spec = cache_spec(call, call->q, call->k, call->v);
  spec->q_heads = extent(call->q, 2);
  if (paged && call->page_indptr) spec->page_list = WORD_csr;
  spec->decode = dense ? extent(call->q, 3) == 1 : !call->q_indptr;
  spec->causal = call->causal || spec->decode;
  spec->window = call->window != 0;
  spec->sink_tokens = call->window && call->sink_tokens;
  spec->sinks = call->sinks != NULL;
  spec->softcap = call->softcap != 0;
  spec->alibi = call->alibi_slopes != NULL;
  if (call->mask) spec->mask = dtype_of(call->mask);
  if (call->rope_turns) spec->rotary_dim = extent(call->rope_turns, 1), spec->rope_interleaved = call->rope_interleaved;
  spec->v_in_k = spec->v_dim < spec->head_dim && starts_like(call->v, call->k);
  spec->aligned = call->q->device.device_type == kDLCPU ||
                  (is_aligned(call->q) && is_aligned(call->k) && is_aligned(call->v) && is_aligned(call->out));
  if (spec->kv_dtype == WORD_float8_e4m3fn && (spec->head_dim | spec->v_dim) % ALIGNMENT_BYTES) spec->aligned = false;
  return 0;
}

/* In doublings: the rows of the sequences that matter, the rows of the call, the keys of a sequence, and how many
   times longer than the mean the sequences that matter are. */
static void position_of(const AttnTuneCall *call, const Spec *spec, double position[4]) {
  int64_t queries = call->q->shape[0], batch, capacity;
  if (spec->layout == WORD_dense) {
    batch = at_least_one(queries), queries *= call->q->shape[1], capacity = call->k->shape[1];
  } else if (spec->layout == WORD_ragged) {
    batch = at_least_one(call->q_indptr->shape[0] - 1), capacity = call->k->shape[0] / batch;
  } else {
    batch = at_least_one(call->kv_lens->shape[0]);
    capacity = extent(call->page_table, 1) / (call->page_indptr ? batch : 1) * spec->page_size;
  }
  const int64_t longest = call->max_q_len > 0 ? call->max_q_len : queries - batch + 1;
  const int64_t each = at_least_one(queries % batch ? longest : queries / batch);
  position[0] = log2(within(spec->q_heads / spec->kv_heads * each, LONG_ROWS));
  position[1] = log2(at_least_one(queries) * spec->q_heads);
  position[2] = log2(at_least_one(within(within(capacity, call->max_kv_len), call->window)));
  position[3] = log2(fmax(each / fmax((double)queries / batch, 1), 1));
}

static double distance(const double one[4], const double other[4]) {
  return ROWS_WEIGHT * fabs(one[0] - other[0]) + fabs(one[1] - other[1]) + fabs(one[2] - other[2]) +
         fabs(one[3] - other[3]);
}

static void add_spec(char *text, const Spec *spec) {
  const int32_t *values = (const int32_t *)spec, *defaults = (const int32_t *)&DEFAULT_SPEC;
  for (size_t i = 0; i < COUNT(FIELDS); i++) {
    if (values[i] == defaults[i]) continue;
    add_text(text, " %s", FIELDS[i].name);
    if (FIELDS[i].kind == 'n') add_text(text, "=%d", values[i]);
    if (FIELDS[i].kind == 'w') add_text(text, "=%s", WORDS[values[i]]);
    if (FIELDS[i].kind == 'f' && !values[i]) add_text(text, "=False");
  }
}

static int rows_of(const char *what, const Entry *table, const Spec *spec, const Row **rows) {
  for (const Entry *entry = table; entry->rows; entry++)
    if (!memcmp(&entry->spec, spec, sizeof *spec)) return *rows = entry->rows, 0;
  char text[sizeof last_error] = "";
  add_spec(text, spec);
  add_text(text, "; tune it and export again. It has:");
  for (const Entry *entry = table; entry->rows; entry++)
    if (entry->spec.aligned) add_text(text, "\n "), add_spec(text, &entry->spec);
  return fail("the bundle has no kernel of %s for%s", what, text);
}

static int choose(const AttnTuneCall *call, const Row **nearest) {
  Spec spec;
  double position[4];
  int32_t units;
  TRY(attention_spec(call, &spec) || device_units(call->q->device, &units));
  TRY(rows_of("attention", ATTENTION, &spec, nearest));
  position_of(call, &spec, position);
  for (const Row *row = *nearest; row->kernel; row++)
    if (distance(position, row->position) < distance(position, (*nearest)->position)) *nearest = row;
  return 0;
}

static bool takes(const Row *row, size_t offset) {
  for (const Argument *argument = row->arguments; argument->name; argument++)
    if (argument->offset == offset) return true;
  return false;
}

/* Nothing that was given is ignored, and no number spoils the result. */
static int check_given(const Row *row, const Values *values) {
  for (const Argument *given = GIVEN; given->name; given++) {
    const void *value = (const char *)values + given->offset;
    const float number = given->kind == FLOAT32 ? *(const float *)value : 0;
    const bool is_signed = given->offset == offsetof(Values, call.scale);
    if (!isfinite(number) || (number < 0 && !is_signed))
      return fail("%s is %g; it must be a %s number", given->name, number, is_signed ? "finite" : "positive");
    if ((given->kind == TENSOR ? *(const void *const *)value != NULL : number != 0 && number != 1) &&
        !takes(row, given->offset))
      return fail("%s was given, but it does not go with the rest of this call", given->name);
  }
  return 0;
}

static int run(const Row *row, Values *values, DLDevice device) {
  AttnTuneCall *call = &values->call;
  TRY(check_given(row, values) || device_units(device, &values->units));
  if (!call->scale && call->q) call->scale = pow(extent(call->q, 1), -0.5);
  if (!call->k_scale) call->k_scale = 1;
  if (!call->v_scale) call->v_scale = 1;
  if (!call->rope_factor) call->rope_factor = 1;
  TVMFFIAny packed[MOST_ARGUMENTS] = {0}, result = {0}, *next = packed;
  for (const Argument *argument = row->arguments; argument->name; argument++, next++) {
    const void *value = (const char *)values + argument->offset;
    if (argument->kind == INT32) next->type_index = kTVMFFIInt, next->v_int64 = *(const int32_t *)value;
    if (argument->kind == FLOAT32) next->type_index = kTVMFFIFloat, next->v_float64 = *(const float *)value;
    if (argument->kind == TENSOR && (next->v_ptr = *(void *const *)value)) next->type_index = kTVMFFIDLTensorPtr;
  }
  void *callers_stream;
  TRY(TVMFFIEnvSetStream(device.device_type, device.device_id, call->stream, &callers_stream));
  const int status = row->kernel(NULL, packed, next - packed, &result);
  return TVMFFIEnvSetStream(device.device_type, device.device_id, callers_stream, NULL) || status;
}

/* Scratch holds the partials, and then the counters. */
static int scratch_sizes(DLDevice device, int64_t *floats, int64_t *words) {
  int32_t units;
  TRY(device_units(device, &units));
  *floats = (int64_t)units * FLOATS_PER_UNIT, *words = (int64_t)units * WORDS_PER_UNIT + 1;
  return 0;
}

static int check_scratch(const void *scratch) {
  if (!scratch) return fail("scratch is missing; see attn_tune_scratch_bytes");
  return (uintptr_t)scratch % ALIGNMENT_BYTES ? fail("scratch must start at a multiple of %d bytes", ALIGNMENT_BYTES) : 0;
}

static int attend(const AttnTuneCall *call) {
  const Row *row;
  int64_t floats, words;
  TRY(choose(call, &row) || check_scratch(call->scratch) || scratch_sizes(call->q->device, &floats, &words));
  const DLTensor partials = {call->scratch, call->q->device, 1, {kDLFloat, 32, 1}, &floats};
  const DLTensor counters = {(float *)call->scratch + floats, call->q->device, 1, {kDLInt, 32, 1}, &words};
  Values values = {*call, &partials, &counters, 0, row->blocks, row->partitions, row->partition_keys};
  return run(row, &values, call->q->device);
}

static int append(const AttnTuneCall *call) {
  const Row *row;
  TRY(need("k", call->k, 3) || need("slots", call->slots, 1));
  TRY(need("k_pages", call->k_pages, 4) || need("v_pages", call->v_pages, 4));
  const Spec spec = cache_spec(call, call->k, call->k_pages, call->v_pages);
  TRY(rows_of("append_kv", APPEND, &spec, &row));
  return run(row, &(Values){*call}, call->k->device);
}

int attn_tune_scratch_bytes(DLDevice device, size_t *bytes) {
  int64_t floats, words;
  TRY(reported(scratch_sizes(device, &floats, &words)));
  *bytes = 4 * (floats + words);
  return 0;
}

int attn_tune_prepare_scratch(DLDevice device, void *scratch, void *stream) {
  int64_t floats, words;
  return reported(scratch_sizes(device, &floats, &words) || check_scratch(scratch) ||
                  device_fill(device, scratch, 0xFF, 4 * floats, stream) ||
                  device_fill(device, (float *)scratch + floats, 0, 4 * words, stream));
}

int attn_tune_attention(const AttnTuneCall *call) { return reported(attend(call)); }

int attn_tune_lookup(const AttnTuneCall *call, const char **config) {
  const Row *row;
  TRY(reported(choose(call, &row)));
  *config = row->config;
  return 0;
}

int attn_tune_append_kv(const AttnTuneCall *call) { return reported(append(call)); }

const char *attn_tune_error(void) { return last_error; }
