/* The host's processor. Kernels run on the thread pool of TVM's runtime. */
#include <stdatomic.h>
#include <string.h>

#include "device.h"
#include "device.inc"

/* Kernels reach the pool through this pointer. TVM FFI's loader sets it, but a program that links us has no loader. */
int TVMBackendParallelLaunch(void *task, void *data, int tasks);
int (*__TVMBackendParallelLaunch)(void *, void *, int) = TVMBackendParallelLaunch;

static int count_threads(int32_t *threads) {
  static const char name[] = "runtime.NumThreads";
  TVMFFIObjectHandle function;
  TVMFFIAny result = {0};
  TRY(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, sizeof name - 1}, &function));
  int status = TVMFFIFunctionCall(function, NULL, 0, &result);
  TVMFFIObjectDecRef(function);
  *threads = (int32_t)result.v_int64;
  return status;
}

int device_units(DLDevice device, int32_t *units) {
  static atomic_int threads; /* asked once, since the size of scratch follows from it */
  if (device.device_type != kDLCPU)
    return fail("the bundle was built for %s, and does not run on a device of DLPack type %d", BUILT_FOR,
                device.device_type);
  if (!(HAS_INSTRUCTIONS))
    return fail("the bundle was built for %s, and does not run on this processor, which lacks instructions", BUILT_FOR);
  if (!(*units = threads)) {
    TRY(count_threads(units));
    threads = *units;
  }
  return 0;
}

int device_fill(DLDevice device, void *memory, int byte, size_t size, void *stream) {
  memset(memory, byte, size);
  return 0;
}
