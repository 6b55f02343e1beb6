// Preprocessing.prepare_input on the GPU, one thread per output pixel. resize.py defines the upper-case constants.
// The frame is averaged over squares of `block` pixels, then sampled with a triangle filter: one source pixel
// wide as OpenCV's bilinear is, or with ANTIALIAS as wide as an output pixel, as Pillow's is.

extern "C" __global__ void resize_frame(const unsigned char* __restrict__ frame, unsigned char* __restrict__ input,
                                        int width, int height, int content_width, int content_height, int block) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= INPUT_WIDTH * INPUT_HEIGHT) return;
  const int x = index % INPUT_WIDTH, y = index / INPUT_WIDTH;
  unsigned char* pixel = input + 3 * index;
  if (x >= content_width || y >= content_height) {
    pixel[0] = PAD_BLUE, pixel[1] = PAD_GREEN, pixel[2] = PAD_RED;
    return;
  }

  const int columns = width / block, rows = height / block;
  const float step_x = float(columns) / content_width, step_y = float(rows) / content_height;
  const float radius_x = ANTIALIAS ? fmaxf(step_x, 1.f) : 1.f, radius_y = ANTIALIAS ? fmaxf(step_y, 1.f) : 1.f;
  const float center_x = (x + 0.5f) * step_x - 0.5f, center_y = (y + 0.5f) * step_y - 0.5f;
  const int left = int(fmaxf(ceilf(center_x - radius_x), 0.f)), right = int(fminf(center_x + radius_x, columns - 1.f));
  const int top = int(fmaxf(ceilf(center_y - radius_y), 0.f)), bottom = int(fminf(center_y + radius_y, rows - 1.f));

  float sums[3] = {}, total = 0.f;
  for (int row = top * block; row < (bottom + 1) * block; ++row) {
    const float row_weight = 1.f - fabsf(row / block - center_y) / radius_y;
    for (int column = left * block; column < (right + 1) * block; ++column) {
      const float weight = row_weight * (1.f - fabsf(column / block - center_x) / radius_x);
      const unsigned char* source = frame + 3 * (row * width + column);
      for (int channel = 0; channel < 3; ++channel) sums[channel] += weight * source[channel];
      total += weight;
    }
  }
  for (int channel = 0; channel < 3; ++channel) pixel[channel] = (unsigned char)(sums[channel] / total + 0.5f);
}
