/* NVIDIA GPUs through the driver alone.
 *
 * A kernel's host code asks TVM's runtime for three things by name: to select the device, to encode a tensor map and to
 * launch. This file answers instead, so that the library needs only TVM FFI.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "device.h"

enum { MAX_DEVICES = 64, MAX_RANK = 5 };

typedef struct Service {
  const char *name;
  int (*run)(struct Service *, const TVMFFIAny *);
  /* The rest is of kernels. Their arguments are followed by blocks, any cluster size, threads and any shared bytes. */
  const char *cubin;
  const char *parameters; /* a letter each: i for 32 bits, f for a float, w for 64 bits, m for a tensor map */
  bool has_cluster, overlaps, has_shared;
  _Atomic CUfunction loaded[MAX_DEVICES];
} Service;

static int launch(Service *, const TVMFFIAny *);
#include "device.inc"

/* The driver is found at run time, so that the library links on a machine without one. */
#define EACH_DRIVER_FUNCTION(X)                                                                                   \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)                         \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuMemsetD8Async) X(cuModuleLoadData)       \
  X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuTensorMapEncodeTiled) X(cuLaunchKernelEx)
#define QUOTED(name) #name
#define DECLARE(name) __typeof__(name) *name;
#define FIND(name) \
  if (!(driver.name = dlsym(library, QUOTED(name)))) return fail("NVIDIA's driver is too old: it lacks %s", #name);
#define CU(name, ...) checked(#name, driver.name(__VA_ARGS__))

static struct {
  EACH_DRIVER_FUNCTION(DECLARE)
} driver;
static struct {
  CUcontext context;
  atomic_int units; /* 0 until the device is open */
} gpus[MAX_DEVICES];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int selected;

static int checked(const char *name, CUresult result) {
  const char *cause = NULL;
  if (result == CUDA_SUCCESS) return 0;
  driver.cuGetErrorString(result, &cause);
  return fail_as("RuntimeError", "%s failed on GPU %d: %s", name, selected, cause ? cause : "unknown error");
}

static int open_driver(void) {
  static bool is_open;
  if (is_open) return 0;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail("the bundle was built for %s, and needs NVIDIA's driver: %s", BUILT_FOR, dlerror());
  EACH_DRIVER_FUNCTION(FIND)
  TRY(CU(cuInit, 0));
  is_open = true;
  return 0;
}

static int open_selected(void) {
  CUdevice gpu;
  char name[256];
  int major, minor, shared, units;
  TRY(open_driver() || CU(cuDeviceGet, &gpu, selected) || CU(cuDeviceGetName, name, sizeof name, gpu));
  TRY(CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu));
  TRY(CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu));
  TRY(CU(cuDeviceGetAttribute, &shared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu));
  TRY(CU(cuDeviceGetAttribute, &units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu));
  if (10 * major + minor != CAPABILITY || shared < SHARED_BYTES)
    return fail("the bundle was built for %s, and does not run on %s (sm_%d%d)", BUILT_FOR, name, major, minor);
  TRY(CU(cuDevicePrimaryCtxRetain, &gpus[selected].context, gpu));
  gpus[selected].units = units;
  return 0;
}

static int select_gpu(int64_t index) {
  if (index < 0 || index >= MAX_DEVICES) return fail("there is no GPU number %lld", (long long)index);
  if (gpus[selected = index].units) return 0;
  pthread_mutex_lock(&opening);
  int status = gpus[selected].units ? 0 : open_selected();
  pthread_mutex_unlock(&opening);
  return status;
}

/* Around work on the selected GPU, so that the caller's current device stays what it was. */
static int enter(void) { return CU(cuCtxPushCurrent, gpus[selected].context); }

static int leave(int status) {
  CUcontext context;
  driver.cuCtxPopCurrent(&context);
  return status;
}

int device_units(DLDevice device, int32_t *units) {
  if (device.device_type != kDLCUDA)
    return fail("the bundle was built for %s, and does not run on a device of DLPack type %d", BUILT_FOR,
                device.device_type);
  TRY(select_gpu(device.device_id));
  *units = gpus[selected].units;
  return 0;
}

int device_fill(DLDevice device, void *memory, int byte, size_t size, void *stream) {
  TRY(select_gpu(device.device_id) || enter());
  return leave(CU(cuMemsetD8Async, (CUdeviceptr)memory, byte, size, stream));
}

static int set_device(Service *service, const TVMFFIAny *given) { return select_gpu(given[1].v_int64); }

/* Given the map, a type, the rank and the data; extents, strides, the box and its steps; and four modes. */
static int encode_tensor_map(Service *service, const TVMFFIAny *given) {
  const int rank = given[2].v_int64;
  const TVMFFIAny *next = given + 4;
  cuuint64_t extents[MAX_RANK], strides[MAX_RANK];
  cuuint32_t box[MAX_RANK], steps[MAX_RANK];
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  DLDataType dtype = given[1].v_dtype;
  if (given[1].type_index != kTVMFFIDataType)
    TRY(TVMFFIDataTypeFromString(&(TVMFFIByteArray){given[1].v_c_str, strlen(given[1].v_c_str)}, &dtype));
  if (dtype.bits != 16) type = dtype.bits == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  for (int axis = 0; axis < rank; axis++) extents[axis] = next++->v_int64;
  for (int axis = 1; axis < rank; axis++) strides[axis - 1] = next++->v_int64;
  for (int axis = 0; axis < rank; axis++) box[axis] = next++->v_int64;
  for (int axis = 0; axis < rank; axis++) steps[axis] = next++->v_int64;
  TRY(enter());
  return leave(CU(cuTensorMapEncodeTiled, given[0].v_ptr, type, rank, given[3].v_ptr, extents, strides, box, steps,
                  next[0].v_int64, next[1].v_int64, next[2].v_int64, next[3].v_int64));
}

/* Two threads may both load a kernel. Either copy serves. */
static int load(Service *kernel, int shared_bytes) {
  CUmodule module;
  CUfunction function;
  if (kernel->loaded[selected]) return 0;
  TRY(CU(cuModuleLoadData, &module, kernel->cubin) || CU(cuModuleGetFunction, &function, module, kernel->name));
  TRY(CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes));
  kernel->loaded[selected] = function;
  return 0;
}

static int launch(Service *kernel, const TVMFFIAny *given) {
  const size_t count = strlen(kernel->parameters);
  void *addresses[count];
  union {
    int32_t whole;
    float real;
  } narrowed[count];
  for (size_t i = 0; i < count; i++) {
    const char kind = kernel->parameters[i];
    if (kind == 'i') narrowed[i].whole = (int32_t)given[i].v_int64;
    if (kind == 'f') narrowed[i].real = (float)given[i].v_float64;
    addresses[i] = kind == 'm' ? given[i].v_ptr : kind == 'w' ? (void *)&given[i].v_int64 : (void *)&narrowed[i];
  }
  const TVMFFIAny *threads = given + count + 1 + kernel->has_cluster;
  CUlaunchAttribute attributes[] = {
      {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {given[count + 1].v_int64, 1, 1}},
      {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value.programmaticStreamSerializationAllowed = 1},
  };
  const CUlaunchConfig config = {
      .gridDimX = given[count].v_int64 > 0 ? given[count].v_int64 : 1,
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = threads->v_int64,
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = kernel->has_shared ? threads[1].v_int64 : 0,
      .hStream = TVMFFIEnvGetStream(kDLCUDA, selected),
      .attrs = attributes + !kernel->has_cluster,
      .numAttrs = kernel->has_cluster + kernel->overlaps,
  };
  TRY(enter());
  TRY(load(kernel, config.sharedMemBytes) && leave(-1));
  return leave(CU(cuLaunchKernelEx, &config, kernel->loaded[selected], addresses, NULL));
}

static Service SERVICES[] = {{"__tvm_set_device", set_device}, {"runtime.cuTensorMapEncodeTiled", encode_tensor_map}};

static int find_service(void *library, const char *name, void **found) {
  for (size_t i = 0; i < COUNT(SERVICES) + COUNT(KERNELS); i++) {
    Service *service = i < COUNT(SERVICES) ? &SERVICES[i] : &KERNELS[i - COUNT(SERVICES)];
    if (!strcmp(service->name, name)) return *found = service, 0;
  }
  return fail_as("RuntimeError", "a kernel needs %s, which the library lacks", name);
}

static int run_service(Service *service, const TVMFFIAny *given, int32_t count, TVMFFIAny *result) {
  return service->run(service, given);
}

/* The host code calls through these. They are hidden, so that TVM FFI's loader leaves them as they are. */
INTERNAL void *__TVMFFIEnvModLookupFromImports = find_service;
INTERNAL void *__TVMFFIFunctionCall = run_service;
INTERNAL void *__TVMFFIHandleInitOnce = TVMFFIHandleInitOnce;
