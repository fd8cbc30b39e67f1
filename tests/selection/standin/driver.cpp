// Runs selections in a program of their own, as the sanitizers need, with no slack in any allocation.
//
// A line of input is:  format item_bytes rows length misalignment masked kind upper lower workspace_shortfall path
// The file holds the items and, if they are masked, each row's count. A line of output is one row's value and cut, in
// hexadecimal.
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "select.h"

int main() {
  constexpr int kCutLength = 6;
  int format, masked;
  int64_t item_bytes, rows, length, misalignment, shortfall;
  fusedloss_window window = {};
  window.mean = 1;
  std::string path;
  while (std::cin >> format >> item_bytes >> rows >> length >> misalignment >> masked >> window.kind >>
             window.upper.value >> window.lower.value >> shortfall >> std::ws &&
         std::getline(std::cin, path)) {
    std::vector<char> storage((misalignment + rows * length) * item_bytes);
    char* items = storage.data() + misalignment * item_bytes;
    std::vector<double> counts(masked ? rows : 0);
    std::ifstream file(path, std::ios::binary);
    file.read(items, rows * length * item_bytes);
    if (!file.read(reinterpret_cast<char*>(counts.data()), counts.size() * sizeof(double))) return 2;

    std::vector<char> workspace(fusedloss_workspace_bytes(rows, length, format, &window) - shortfall, -1);
    const bool is_wide = format == FUSEDLOSS_FLOAT64;
    std::vector<float> narrow(is_wide ? 0 : rows);
    std::vector<double> wide(is_wide ? rows : 0), cuts(rows * kCutLength);
    void* values = is_wide ? static_cast<void*>(wide.data()) : narrow.data();
    if (fusedloss_select_rows(items, rows, length, format, masked ? counts.data() : nullptr, &window, values,
                              cuts.data(), workspace.data(), nullptr)) {
      return 3;
    }
    for (int64_t row = 0; row < rows; ++row) {
      printf("%a", is_wide ? wide[row] : narrow[row]);
      for (int entry = 0; entry < kCutLength; ++entry) printf(" %a", cuts[row * kCutLength + entry]);
      printf("\n");
    }
  }
}
