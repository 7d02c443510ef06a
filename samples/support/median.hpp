// Times work by the host's clock. nvcc reads this too, as C++17.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

template <class Work>
double time_us(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

/// Of one value or more. 50 gives the median, and 100 the greatest.
inline double percentile(std::vector<double> values, std::size_t percent) {
  std::sort(values.begin(), values.end());
  return values[std::min(values.size() * percent / 100, values.size() - 1)];
}

/// After one run that does not count.
template <class Work>
double median_us(const Work& work, int trials) {
  work();
  std::vector<double> times(trials);
  for (double& time : times) time = time_us(work);
  return percentile(times, 50);
}
