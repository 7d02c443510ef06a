// Times work by the host's clock. nvcc reads this too, as C++17.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

/// After one run that does not count.
inline double median_us(const std::function<void()>& work, int trials) {
  work();
  std::vector<double> times;
  for (int trial = 0; trial < trials; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}
