// Runs selections in a program of their own, as the sanitizers need, with no slack in any allocation.
//
// A line of input is:  format item_bytes length misalignment alpha workspace_shortfall path
// A line of output is the value and the cut, in hexadecimal.
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iostream>
#include <memory>
#include <string>

#include "select.h"

int main() {
  int format;
  int64_t item_bytes, length, misalignment, shortfall;
  double alpha;
  std::string path;
  while (std::cin >> format >> item_bytes >> length >> misalignment >> alpha >> shortfall >> std::ws &&
         std::getline(std::cin, path)) {
    const std::unique_ptr<char[]> storage(new char[(misalignment + length) * item_bytes]);
    char* items = storage.get() + misalignment * item_bytes;
    if (!std::ifstream(path, std::ios::binary).read(items, length * item_bytes)) return 2;

    const int64_t workspace_bytes = fusedloss_workspace_bytes(length, format) - shortfall;
    const std::unique_ptr<char[]> workspace(new char[workspace_bytes]);
    memset(workspace.get(), 0xff, workspace_bytes);

    float narrow;
    double wide, cut[6];
    void* value = format == FUSEDLOSS_FLOAT64 ? static_cast<void*>(&wide) : &narrow;
    if (fusedloss_select(items, length, format, nullptr, alpha, 1e-14, 0, 0, 1, value, cut, workspace.get(), nullptr)) {
      return 3;
    }
    printf("%a", format == FUSEDLOSS_FLOAT64 ? wide : narrow);
    for (const double entry : cut) printf(" %a", entry);
    printf("\n");
  }
}
