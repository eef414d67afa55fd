// CUB's default device-wide sums, for the benchmark to call through ctypes.
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_segmented_reduce.cuh>

extern "C" int cub_sum(void* workspace, size_t bytes, const float* input, float* out, size_t count, cudaStream_t stream) {
  if (count <= INT_MAX) {
    return cub::DeviceReduce::Sum(workspace, bytes, input, out, static_cast<int>(count), stream);
  }
  return cub::DeviceReduce::Sum(workspace, bytes, input, out, count, stream);
}

extern "C" int cub_segmented_sum(const float* input, const int64_t* offsets, float* out, int segments, cudaStream_t stream) {
  size_t bytes = 1;  // it needs no workspace, but a null address would only ask for the size
  return cub::DeviceSegmentedReduce::Sum(out, bytes, input, out, segments, offsets, offsets + 1, stream);
}
