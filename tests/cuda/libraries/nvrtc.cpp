// Passes calls on to the real NVRTC, and returns its PTX where machine code is asked for.
#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace {

template <typename... Arguments>
int real(const char* name, Arguments... arguments) {
  static void* library = dlopen(NVRTC_PATH, RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return real("nvrtcVersion", major, minor); }
int nvrtcDestroyProgram(void** program) { return real("nvrtcDestroyProgram", program); }
int nvrtcGetProgramLogSize(void* program, size_t* size) { return real("nvrtcGetProgramLogSize", program, size); }
int nvrtcGetProgramLog(void* program, char* log) { return real("nvrtcGetProgramLog", program, log); }
int nvrtcGetCUBINSize(void* program, size_t* size) { return real("nvrtcGetPTXSize", program, size); }
int nvrtcGetCUBIN(void* program, char* code) { return real("nvrtcGetPTX", program, code); }

int nvrtcCreateProgram(void** program, char* source, char* name, int count, char** headers, char** names) {
  return real("nvrtcCreateProgram", program, source, name, count, headers, names);
}

// A virtual architecture skips the assembler, which takes most of the time.
int nvrtcCompileProgram(void* program, int count, const char** given) {
  std::vector<std::string> options(given, given + count);
  std::vector<const char*> pointers;
  for (std::string& option : options) {
    if (option.starts_with("-arch=sm")) option.replace(option.find("sm"), 2, "compute");
    pointers.push_back(option.c_str());
  }
  return real("nvrtcCompileProgram", program, count, pointers.data());
}
}
