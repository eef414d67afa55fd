// CUB's default device-wide sum, for the benchmark to call through ctypes.
#include <cub/device/device_reduce.cuh>

extern "C" int cub_sum(void* scratch, size_t bytes, const float* input, float* out, size_t count, cudaStream_t stream) {
  if (count <= INT_MAX) {
    return cub::DeviceReduce::Sum(scratch, bytes, input, out, static_cast<int>(count), stream);
  }
  return cub::DeviceReduce::Sum(scratch, bytes, input, out, count, stream);
}
