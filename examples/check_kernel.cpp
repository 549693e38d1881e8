// Tests a C++ kernel against what `jaxconv generate` wrote, and saves its output for `verify`.
//
//   jaxconv generate mb2_ic4oc5_iw17kw3pw1 --out problem
//   c++ -o check_kernel examples/check_kernel.cpp && ./check_kernel problem
//   jaxconv verify problem

#include <cmath>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int N = 2, C = 4, K = 5, L = 17, TAPS = 3, PAD = 1;

std::vector<float> load(const std::string& path, int count) {
  std::vector<float> values(count);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(float)))
    throw std::runtime_error("cannot read " + path);
  return values;
}

float kernel(const float* x, const float* w, int position) {
  float sum = 0;
  for (int c = 0; c < C; ++c)
    for (int tap = 0; tap < TAPS; ++tap)
      if (int at = position + tap - PAD; at >= 0 && at < L) sum += x[c * L + at] * w[c * TAPS + tap];
  return sum;
}

int main(int argc, char** argv) {
  const std::string folder = std::string(argc > 1 ? argv[1] : ".") + "/";
  auto x = load(folder + "x.bin", N * C * L), w = load(folder + "w.bin", K * C * TAPS);
  auto bias = load(folder + "bias.bin", K), expected = load(folder + "expected.bin", N * K * L);
  auto bound = load(folder + "bound.bin", N * K * L);
  std::ofstream output(folder + "y.bin", std::ios::binary);
  int wrong = 0;
  for (int i = 0; i < N * K * L; ++i) {
    const int item = i / (K * L), k = i / L % K;
    const float y = kernel(&x[item * C * L], &w[k * C * TAPS], i % L) + bias[k];
    wrong += !(std::abs(y - expected[i]) <= bound[i]);  // Written so that a NaN is wrong.
    output.write(reinterpret_cast<const char*>(&y), sizeof y);
  }
  std::cout << wrong << " wrong\n";
  return wrong > 0;
}
