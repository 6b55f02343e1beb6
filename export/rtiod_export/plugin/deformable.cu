// Multi-scale deformable attention: softmax, sampling locations, bilinear sampling and the weighted sum in one pass.
// kernel.py defines the upper-case constants. A thread owns LANES neighbouring channels of one head of one query, so each
// corner is one vector load and a head's threads read contiguous memory. All arithmetic is FP32.

#if HALF_VALUES
typedef unsigned short Value;
__device__ inline float to_float(Value bits) {
#ifdef __CUDA_ARCH__  // NVRTC comes without cuda_fp16.h
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
  return number;
#else
  return __builtin_bit_cast(_Float16, bits);
#endif
}
#else
typedef float Value;
__device__ inline float to_float(Value number) { return number; }
#endif

template <typename Element>
struct alignas(sizeof(Element) * LANES < 16 ? sizeof(Element) * LANES : 16) Vector {
  Element lane[LANES];
};

extern "C" __global__ void deformable_attention(
    const Vector<Value>* __restrict__ values,  // [batch, TOKENS, HEADS, channels]: levels concatenated, row-major
    const float* __restrict__ offsets,         // [batch, queries, HEADS, SAMPLES, 2]
    const float* __restrict__ logits,          // [batch, queries, HEADS, SAMPLES]
    const float* __restrict__ boxes,           // [batch, queries, 4]: cx, cy, w, h as fractions
    Vector<float>* __restrict__ output,        // [batch, queries, HEADS, channels]
    int queries, int threads) {
  const int heights[] = {HEIGHTS}, widths[] = {WIDTHS}, points[] = {POINTS};
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= threads) return;
  const int head = thread / VECTORS, query = head / HEADS;  // both index the whole batch
  const float* box = boxes + 4 * query;
  offsets += head * SAMPLES * 2;
  logits += head * SAMPLES;
  values += (long long)(query / queries) * TOKENS * HEADS * VECTORS + thread % (HEADS * VECTORS);

  float max_logit = logits[0];
#pragma unroll
  for (int sample = 1; sample < SAMPLES; ++sample) max_logit = fmaxf(max_logit, logits[sample]);

  Vector<float> sum = {};
  float total = 0.f;
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) {
    const int height = heights[level], width = widths[level];
    const float scale = OFFSET_SCALE / points[level];
#pragma unroll
    for (int point = 0; point < points[level]; ++point, ++logits, offsets += 2) {
      const float weight = expf(*logits - max_logit);
      total += weight;
      // In tokens, from the first token's centre. The clamp keeps far and non-finite points from overflowing an int.
      const float x = fminf(fmaxf((box[0] + offsets[0] * box[2] * scale) * width - 0.5f, -1.f), float(width));
      const float y = fminf(fmaxf((box[1] + offsets[1] * box[3] * scale) * height - 0.5f, -1.f), float(height));
      const int left = int(floorf(x)), top = int(floorf(y));
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int column = left + corner % 2, row = top + corner / 2;
        if (column < 0 || column >= width || row < 0 || row >= height) continue;
        const float coefficient = weight * (1.f - fabsf(x - column)) * (1.f - fabsf(y - row));
        const Vector<Value> token = values[(row * width + column) * HEADS * VECTORS];
#pragma unroll
        for (int lane = 0; lane < LANES; ++lane) sum.lane[lane] += coefficient * to_float(token.lane[lane]);
      }
    }
    values += height * width * HEADS * VECTORS;
  }
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) sum.lane[lane] /= total;
  output[thread] = sum;
}
