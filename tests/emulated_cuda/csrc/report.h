// Counters and faults, and how observe.py reads them.
#pragma once
#include "state.h"

namespace {

void print_python_stack() {  // what faulthandler uses; it needs no GIL
  auto thread = reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState"));
  auto dump = reinterpret_cast<void (*)(int, void*)>(dlsym(RTLD_DEFAULT, "_Py_DumpTraceback"));
  if (thread && dump && thread()) dump(STDERR_FILENO, thread());
}

}  // namespace

namespace emu {

void count(const string& name, long amount) {
  Lock lock(S.mutex);
  S.counters[name] += amount;
}

void fault(const string& text) {
  Lock lock(S.mutex);
  count("faults");
  if (!S.faults.insert(text).second) return;
  dprintf(STDERR_FILENO, "EMU FAULT on rank %s: %s\n", getenv("RANK") ?: "0", text.c_str());
  print_python_stack();
}

}  // namespace emu

extern "C" {

const char* emu_counters() {
  thread_local string text;
  Lock lock(S.mutex);
  text.clear();
  for (auto& [name, value] : S.counters) text += name + "\t" + std::to_string(value) + "\n";
  return text.c_str();
}

const char* emu_take_faults() {
  thread_local string text;
  Lock lock(S.mutex);
  text.clear();
  for (auto& fault : S.faults) text += fault + "\n";
  S.faults.clear();
  return text.c_str();
}

}  // extern "C"
