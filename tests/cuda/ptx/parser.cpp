// Reads the PTX that NVRTC writes for kernels whose functions are all inlined.
#include <sstream>
#include <utility>

#include "statement.h"

namespace {

constexpr const char* SPACES = " \t\r\n";

std::string trimmed(const std::string& text) {
  size_t first = text.find_first_not_of(SPACES);
  return first == text.npos ? "" : text.substr(first, text.find_last_not_of(SPACES) + 1 - first);
}

u32 round_up(u32 value, u32 multiple) { return (value + multiple - 1) / multiple * multiple; }

// An integer, or a float's bits after `0f` or `0d`.
u64 number(const std::string& text) {
  bool is_float = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]);
  return is_float ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
}

// As in `.shared .align 4 .b8 name[16]`.
struct Variable {
  std::string name;
  Type type = U32;
  u32 alignment = 0, bytes = 0;
  std::vector<std::string> initial_values;

  explicit Variable(const std::string& declaration) {
    auto sides = split(declaration, '=');
    std::istringstream words(sides[0]);
    for (std::string word; words >> word; name = word) {
      if (word == ".align") words >> alignment;
      if (word[0] == '.') type = Type::named(word.substr(1)).value_or(type);
    }
    size_t bracket = name.find('[');
    bytes = type.bytes() * (bracket == name.npos ? 1 : std::atoi(&name[bracket + 1]));
    name = name.substr(0, bracket);
    alignment = std::max<u32>(alignment, type.bytes());
    if (sides.size() < 2) return;
    initial_values = split(sides[1][0] == '{' ? sides[1].substr(1, sides[1].size() - 2) : sides[1], ',');
  }
};

class KernelParser {
 public:
  // `outer` has the declarations at the module's level.
  KernelParser(const std::string& header, const std::string& body, const std::vector<std::string>& outer) {
    parse_header(header);
    for (auto& declaration : outer) {
      if (body.find(Variable(declaration).name) != body.npos) declare(declaration);
    }
    parse_body(body);
    for (auto& branch : branches) {
      auto& targets = kernel.instructions[branch.instruction].targets;
      auto listed = label_lists.find(branch.label);
      for (auto& label : listed == label_lists.end() ? std::vector{branch.label} : listed->second) {
        targets.push_back(find_label(label, branch.scope));
      }
    }
    // Dynamic shared memory starts after the static kind, whose size is known only now.
    for (Preset& preset : kernel.presets) {
      if (preset.name != dynamic_shared || dynamic_shared.empty()) continue;
      kernel.static_shared_bytes = round_up(kernel.static_shared_bytes, 16);
      preset.value = FIRST_SHARED_ADDRESS + kernel.static_shared_bytes;
    }
  }

  Kernel kernel;

 private:
  struct Scope {
    int parent;
    // Whether a register, or each of a numbered family, is wide.
    std::map<std::string, bool> declared{};
    std::map<std::string, Register> registers{};
    std::map<std::string, int> labels{};
  };
  struct Branch {
    size_t instruction;
    std::string label;
    int scope;
  };

  std::vector<Scope> scopes{{-1}};
  int scope = 0;
  std::vector<Branch> branches;
  std::map<std::string, std::vector<std::string>> label_lists;
  std::map<std::string, std::pair<Preset::Kind, u64>> symbols;
  std::map<std::pair<std::string, bool>, Register> constants;
  std::string dynamic_shared;

  void parse_header(const std::string& header) {
    size_t open = header.find('('), close = header.find(')');
    kernel.name = trimmed(header.substr(0, open));
    u32 offset = 0;
    for (auto& declaration : split(header.substr(open + 1, close - open - 1), ',')) {
      Variable parameter(declaration);
      offset = round_up(offset, parameter.alignment);
      symbols[parameter.name] = {Preset::Parameter, offset};
      kernel.parameters.push_back({offset, parameter.bytes});
      offset += parameter.bytes;
    }
    const std::string limit = ".maxntid";
    if (size_t at = header.find(limit); at != header.npos) kernel.most_threads = std::atoi(&header[at + limit.size()]);
  }

  void parse_body(const std::string& body) {
    std::string label;
    for (size_t at = 0; (at = body.find_first_not_of(SPACES, at)) != body.npos; at++) {
      size_t word_end = body.find_first_of(" \t\n.:;", at);
      if (body[at] == '{') {
        scopes.push_back({scope});
        scope = scopes.size() - 1;
      } else if (body[at] == '}') {
        scope = scopes[scope].parent;
      } else if (body[word_end] == ':') {
        label = body.substr(at, word_end - at);
        scopes[scope].labels[label] = kernel.instructions.size();
        at = word_end;
      } else {
        std::string text = body.substr(at, body.find(';', at) - at);
        at += text.size();
        if (text.starts_with(".branchtargets")) {
          label_lists[label] = split(text.substr(text.find_first_of(SPACES)), ',');
        } else if (text.starts_with('.')) {
          declare(text);
        } else if (!text.empty()) {
          kernel.instructions.push_back(parse_instruction(text));
        }
      }
    }
    kernel.instructions.push_back({.text = "the kernel's end", .exits = true});
  }

  void declare(const std::string& text) {
    if (text.starts_with(".pragma")) return;
    if (text.starts_with(".reg")) {
      size_t type = text.find('.', 1), names = text.find_first_of(SPACES, type);
      bool is_wide = text.substr(type, names - type).ends_with("64");
      for (auto& name : split(text.substr(names), ',')) scopes[scope].declared[split(name, '<')[0]] = is_wide;
      return;
    }
    Variable variable(text);
    auto place = [&](u32& used) {
      used = round_up(used, variable.alignment) + variable.bytes;
      return used - variable.bytes;
    };
    if (text.starts_with(".extern")) {
      dynamic_shared = variable.name;
      symbols[variable.name] = {Preset::Number, 0};
    } else if (text.find(".shared") != text.npos) {
      symbols[variable.name] = {Preset::Number, FIRST_SHARED_ADDRESS + place(kernel.static_shared_bytes)};
    } else if (text.starts_with(".local")) {
      symbols[variable.name] = {Preset::Local, place(kernel.local_bytes)};
    } else {
      u8* data = global_memory::allocate(variable.bytes);
      std::memset(data, 0, variable.bytes);
      symbols[variable.name] = {Preset::Number, u64(data)};
      for (auto& initial : variable.initial_values) {
        u64 value = number(initial);
        data = std::copy_n(reinterpret_cast<u8*>(&value), variable.type.bytes(), data);
      }
    }
  }

  Instruction parse_instruction(std::string text) {
    Instruction instruction{text};
    auto take_word = [&] {
      std::string word = text.substr(0, text.find_first_of(SPACES));
      text = trimmed(text.substr(word.size()));
      return word;
    };
    if (text[0] == '@') {
      instruction.guard_is_negated = text[1] == '!';
      instruction.guard = resolve(take_word().substr(1 + instruction.guard_is_negated), U32);
    }
    auto words = split(take_word(), '.');
    auto resolver = [this](const std::string& name, Type type) { return resolve(name, type); };
    Statement statement{words[0], {words.begin() + 1, words.end()}, split(text, ','), {}, resolver};
    for (auto& modifier : statement.modifiers) {
      if (auto type = Type::named(modifier)) statement.types.push_back(*type);
    }
    if (statement.name == "bra" || statement.name == "brx") {
      branches.push_back({kernel.instructions.size(), statement.operands.back(), scope});
      if (statement.name == "brx") instruction.target_index = statement.operand(0, U32);
      return instruction;
    }
    instruction.exits = statement.name == "ret" || statement.name == "exit";
    if (instruction.exits) return instruction;
    for (auto decode : {decode_move, decode_access, decode_collective, decode_matrix, decode_float, decode_integer}) {
      if (decode(statement, instruction)) return instruction;
    }
    throw Fault("this instruction is not emulated: " + instruction.text);
  }

  Register new_register(bool is_wide) {
    kernel.register_rows += 1 + is_wide;
    return {kernel.register_rows - 1 - is_wide, is_wide};
  }

  Register resolve(const std::string& name, Type type) {
    if (name == "_") return new_register(type.is_wide());
    std::string family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int at = scope; at >= 0; at = scopes[at].parent) {
      auto& [parent, declared, registers, labels] = scopes[at];
      auto declaration = declared.find(declared.contains(name) ? name : family);
      if (declaration == declared.end()) continue;
      if (!registers.contains(name)) registers[name] = new_register(declaration->second);
      return registers[name];
    }
    auto [constant, is_new] = constants.try_emplace({name, type.is_wide()});
    if (!is_new) return constant->second;
    Preset preset{Preset::Number, new_register(type.is_wide()), 0, name};
    if (symbols.contains(name)) {
      std::tie(preset.kind, preset.value) = symbols[name];
    } else if (std::isdigit(name[0]) || name[0] == '-') {
      preset.value = number(name);
    } else {
      preset.kind = Preset::Special;
    }
    kernel.presets.push_back(preset);
    return constant->second = preset.target;
  }

  int find_label(const std::string& label, int at) {
    while (!scopes.at(at).labels.contains(label)) at = scopes[at].parent;
    return scopes[at].labels[label];
  }
};

// Also drops the directives that end with their line, and not with a semicolon.
std::string without_comments(const std::string& text) {
  std::istringstream lines(text);
  std::string kept;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(".version") || line.starts_with(".target") || line.starts_with(".address_size")) continue;
    kept += line.substr(0, line.find("//")) + '\n';
  }
  return kept;
}

size_t closing_brace(const std::string& text, size_t at) {
  for (int depth = 0;; at++) {
    depth += (text.at(at) == '{') - (text[at] == '}');
    if (depth == 0) return at;
  }
}

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> pieces;
  std::string piece;
  int depth = 0;
  for (char letter : text + separator) {
    depth += (letter == '{') - (letter == '}');
    if (letter != separator || depth > 0) {
      piece += letter;
    } else if (auto whole = trimmed(std::exchange(piece, "")); !whole.empty()) {
      pieces.push_back(whole);
    }
  }
  return pieces;
}

std::map<std::string, Kernel> parse_ptx(const std::string& source) {
  const std::string text = without_comments(source), entry = ".visible .entry ";
  std::vector<std::string> declarations;
  std::map<std::string, Kernel> kernels;
  for (size_t at = 0; (at = text.find_first_not_of(SPACES, at)) != text.npos; at++) {
    if (text.compare(at, entry.size(), entry) != 0) {
      declarations.push_back(text.substr(at, text.find(';', at) - at));
      if (declarations.back().find(".func") != text.npos) throw Fault("calls are not emulated: " + declarations.back());
      at += declarations.back().size();
      continue;
    }
    size_t header = at + entry.size(), open = text.find('{', at);
    at = closing_brace(text, open);
    KernelParser parser(text.substr(header, open - header), text.substr(open + 1, at - open - 1), declarations);
    std::string name = parser.kernel.name;
    kernels.emplace(name, std::move(parser.kernel));
  }
  return kernels;
}
