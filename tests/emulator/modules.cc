#include "modules.h"

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "device.h"

namespace emulator {
namespace {

namespace fs = std::filesystem;

// The newest first, since an earlier build's files may still lie there.
std::vector<std::string> read_modules() {
  std::multimap<fs::file_time_type, fs::path, std::greater<>> paths;
  for (const auto& entry : fs::recursive_directory_iterator(PTX_FOLDER)) {
    if (entry.path().extension() == ".ptx") paths.emplace(entry.last_write_time(), entry.path());
  }
  std::vector<std::string> modules;
  for (const auto& [time, path] : paths) {
    std::ifstream file(path);
    std::string line;
    while (std::getline(file, line) && !line.starts_with(".target")) {
    }
    if (!line.starts_with(".target sm_" + std::to_string(architecture()))) continue;
    modules.push_back((std::ostringstream() << file.rdbuf()).str());
  }
  return modules;
}

std::map<std::string, std::string> added;

}  // namespace

std::string add_module(const std::string& kernel, std::string text) {
  const std::string name = kernel + "_" + std::to_string(added.size());
  for (size_t at = 0; (at = text.find(kernel, at)) != text.npos; at += name.size()) {
    text.replace(at, kernel.size(), name);
  }
  added[name] = text.substr(text.find('\n', text.find("\n.target") + 1));
  return name;
}

std::string_view module_of(const std::string& kernel) {
  if (added.contains(kernel)) return added.at(kernel);
  static const std::vector<std::string> modules = read_modules();
  for (const std::string& module : modules) {
    if (module.find(".entry " + kernel + "(") != module.npos) return module;
  }
  throw std::runtime_error("no PTX in " PTX_FOLDER);
}

}  // namespace emulator
