// What a CUDA programmer would write for three of the benchmark's loops.

__device__ float3 operator+(float3 a, float3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ float3 operator*(float s, float3 a) { return {s * a.x, s * a.y, s * a.z}; }

__device__ float3 Lorenz(float3 p, float rho) {
  return {10 * (p.y - p.x), p.x * (rho - p.z) - p.y, p.x * p.y - 8.f / 3 * p.z};
}

extern "C" __global__ void ensemble(const float* rhos, float3* ends, int rows) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  constexpr float dt = 1e-3f;
  const float rho = rhos[row];
  float3 p = {1, 0, 0};
#pragma unroll 8
  for (int step = 0; step < 1000; ++step) {
    const float3 k1 = Lorenz(p, rho);
    const float3 k2 = Lorenz(p + dt / 2 * k1, rho);
    const float3 k3 = Lorenz(p + dt / 2 * k2, rho);
    const float3 k4 = Lorenz(p + dt * k3, rho);
    p = p + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4);
  }
  ends[row] = p;
}

// A thread for each channel of each sequence. It loads one run of steps while it takes the last.
extern "C" __global__ void gated_scan(const float* __restrict__ kept,
                                      const float* __restrict__ added, float* __restrict__ states,
                                      int rows) {
  constexpr int kSteps = 1024, kWidth = 512, kRun = 32;
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const int first = row / kWidth * kSteps * kWidth + row % kWidth;
  kept += first, added += first, states += first;
  float2 run[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) run[i] = {kept[i * kWidth], added[i * kWidth]};
  float state = 0;
  for (int left = kSteps - kRun; left >= 0; left -= kRun) {
    if (left > 0) kept += kRun * kWidth, added += kRun * kWidth;
    float2 next[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) next[i] = {kept[i * kWidth], added[i * kWidth]};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      states[i * kWidth] = state = run[i].x * state + run[i].y;
      run[i] = next[i];
    }
    states += kRun * kWidth;
  }
}

__device__ float ScaledSquare(float error, float before, float after) {
  const float scaled = __fdividef(error, 1e-5f + 1e-5f * fmaxf(fabsf(before), fabsf(after)));
  return scaled * scaled;
}

// Tsit5 with Diffrax's default controller. TSIT5_STAGES and TSIT5_ERROR hold its tableau.
extern "C" __global__ void adaptive_ensemble(const float* rhos, float3* ends, int rows) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  constexpr float kStages[6][6] = TSIT5_STAGES, kError[7] = TSIT5_ERROR;
  const float rho = rhos[row];
  float3 p = {1, 0, 0}, k[7] = {Lorenz(p, rho)};
  float t = 0, dt = 1e-3f;
  for (int step = 0; t < 1 && step < 4096; ++step) {
    const float until = fminf(t + dt, 1);
    dt = until - t;
    float3 next;
#pragma unroll
    for (int stage = 0; stage < 6; ++stage) {
      float3 slope = kStages[stage][0] * k[0];
#pragma unroll
      for (int i = 1; i <= stage; ++i) slope = slope + kStages[stage][i] * k[i];
      next = p + dt * slope;
      k[stage + 1] = Lorenz(next, rho);
    }
    float3 error = kError[0] * k[0];
#pragma unroll
    for (int i = 1; i < 7; ++i) error = error + kError[i] * k[i];
    error = dt * error;
    const float squares = ScaledSquare(error.x, p.x, next.x) + ScaledSquare(error.y, p.y, next.y) +
                          ScaledSquare(error.z, p.z, next.z);
    const bool is_kept = squares < 3;
    if (is_kept) t = until, p = next, k[0] = k[6];
    dt *= fminf(fmaxf(0.9f * __powf(squares / 3, -0.1f), is_kept ? 1 : 0.2f), 10);
  }
  ends[row] = p;
}
