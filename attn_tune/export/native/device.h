/* What dispatch.c needs of a target. Functions return 0, or -1 with an error raised in TVM FFI. */
#include <tvm/ffi/extra/c_env_api.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TRY(call) \
  if (call) return -1

INTERNAL __attribute__((format(printf, 2, 3))) int fail_as(const char *kind, const char *format, ...);
#define fail(...) fail_as("ValueError", __VA_ARGS__)

/* Its multiprocessors or threads. Fails if the kernels do not run on it. */
INTERNAL int device_units(DLDevice device, int32_t *units);

INTERNAL int device_fill(DLDevice device, void *memory, int byte, size_t size, void *stream);
