#include "tests/fuzz/targets.h"

#include <algorithm>
#include <cstdlib>

#include "client/cli/engines/recognise.h"
#include "client/cli/run/readiness.h"
#include "core/base/cgroups.h"
#include "core/base/check.h"
#include "core/base/toml_reader.h"
#include "core/grants/grant.h"
#include "daemon/process/users.h"
#include "daemon/settings/class_files.h"
#include "daemon/settings/settings.h"
#include "daemon/sim/description.h"
#include "daemon/store/generations.h"
#include "os/files.h"
#include "os/procfs.h"

namespace gpuadmit {
namespace {

std::string file(const std::string& path) {
  const Result<std::string> text = os::read_file("config/" + path);
  invariant(text.ok(), "the targets run in the root of the repository");
  return *text;
}

}  // namespace

// In place of the real ones, so that a made-up config reads no folder and looks up no user.
namespace daemon {

std::vector<core::ClassFile> shipped_classes() {
  static const std::vector<core::ClassFile> files = {
      {"hopper", "", file("classes/hopper/HARDWARE.toml")},
      {"discrete", "", file("classes/discrete/HARDWARE.toml")}};
  return files;
}
Result<std::vector<core::ClassFile>> read_class_files(const std::string& /*directory*/) {
  return std::vector<core::ClassFile>();
}
std::optional<std::uint32_t> find_user(const std::string& name) {
  return parse_integer<std::uint32_t>(name);
}
std::optional<std::uint32_t> find_group(const std::string& name) { return find_user(name); }

}  // namespace daemon

namespace fuzz {

const cli::EngineTable& shipped_table() {
  static const cli::EngineTable table = [] {
    cli::EngineTable read;
    invariant(cli::add_engines(read, "", cli::shipped_engines()).ok(),
              "the shipped table is sound");
    return read;
  }();
  return table;
}

namespace {

bool plain_text(std::string_view text) {
  const std::string shown = printable(text);
  invariant(is_utf8(shown) && printable(shown) == shown && is_utf8(quote(text)), "it is printable");
  invariant(shown != text || is_utf8(text), "invalid UTF-8 is spelled out");
  return is_utf8(text);
}

bool size(std::string_view text) {
  const Result<Bytes> bytes = parse_size(text);
  if (const Result<Bytes> asked = parse_request_size(text); accepted(asked)) {
    invariant(*asked == *bytes && *asked > 0, "a request's size is a size above 0");
  }
  if (bytes) {
    invariant(*parse_size(cat(*bytes, "B")) == *bytes, "a size reads back");
    check_message(format_exact_size(*bytes));
  }
  return accepted(bytes);
}

bool duration(std::string_view text) {
  const Result<Duration> span = parse_duration(text);
  if (span) {
    const Duration back = *parse_duration(format_duration(*span));
    invariant(*span <= kForever && back <= *span && *span - back <= *span / 24, "it reads back");
  }
  return accepted(span);
}

bool capability(std::string_view text) {
  const Result<Capability> read = parse_capability(text);
  invariant(!read || *parse_capability(format_capability(*read)) == *read, "it reads back");
  return accepted(read);
}

bool grant_id(std::string_view text) {
  const Result<core::GrantId> id = core::parse_grant_id(text);
  invariant(!id || *core::parse_grant_id(core::format_grant_id(*id)) == *id, "it reads back");
  return accepted(id);
}

bool selector(std::string_view text) {
  if (const auto address = core::normal_pci_address(text)) {
    invariant(core::normal_pci_address(*address) == address, "the normal form stays");
    invariant(core::Selector::parse(text)->matches({"", 0, *address}), "an address names its GPU");
  }
  const auto index = core::select_device(
      text, {{"GPU-6f1c0000-aaaa", 0, "0000:1b:00.0"}, {"GPU-6f1d0000-bbbb", 1, "0000:43:00.0"}});
  invariant(!index || *index < 2, "it names a GPU of the host");
  return accepted(index);
}

// Every getter on every key, two tables deep.
void read_all(const core::TomlTable& table, int depth) {
  for (const std::string& key : table.keys()) {
    std::ignore = std::tuple(table.size(key), table.duration(key),
                             table.version(key, parse_capability), table.counts(key),
                             table.texts(key), table.boolean(key), table.is_word(key, "auto"));
    const double fraction = table.fraction(key).value_or(1);
    invariant(fraction > 0 && fraction <= 1 && table.count(key, 0, 9).value_or(0) <= 9,
              "it is in range");
    if (depth < 2) {
      read_all(table.table(key), depth + 1);
    }
  }
}

bool toml(std::string_view text) {
  const core::TomlTable root = core::TomlTable::parse(text);
  read_all(root, 0);
  if (const auto& error = root.error()) {
    check_message(error->message("file"));
  }
  return root.exists();
}

void check_record(const Result<core::Record>& record) {
  if (accepted(record)) {
    const core::DeviceResourceProfile& profile = record->resource_profile;
    invariant(profile.grantable_bytes <= profile.capacity_bytes &&
                  profile.capacity_bytes <= profile.limit_bytes &&
                  profile.limit_bytes <= profile.owned_bytes &&
                  profile.owned_bytes <= profile.visible_bytes,
              "no more is granted than the device has");
    invariant(record->lane_count >= record->max_active_attempts, "each grant has a lane");
  }
}

core::DiscoveredDevice h100() {
  return {.cuda_total_bytes = 85017755648,
          .host_total_bytes = 512 * kGiB,
          .facts = {.compute_capability = Capability{9, 0}, .pci_address = "0000:1b:00.0"}};
}

// Two classes, "a" and "b", with a form feed between them.
bool classes(std::string_view text) {
  std::vector<core::ClassFile> files;
  for (const std::string_view part : split(text, "\f")) {
    files.push_back({files.empty() ? "a" : "b", "file", std::string(part)});
  }
  const auto catalog = core::ClassCatalog::build(files, daemon::shipped_classes());
  if (catalog) {
    check_record(core::make_record(h100(), {}, *catalog));
    check_record(core::make_record(h100(), {.class_name = "a"}, *catalog));
  }
  return accepted(catalog);
}

bool config(std::string_view text) {
  const Result<daemon::Settings> settings = daemon::parse_settings("/file", text);
  if (settings) {
    check_record(settings->record_for("GPU-6f1c0000-aaaa", h100()));
    std::ranges::for_each(settings->unmatched({}), check_message);
  }
  return accepted(settings);
}

bool machine(std::string_view text) { return accepted(sim::parse_description("file", text)); }

bool generations(std::string_view text) { return accepted(store::parse_generations("file", text)); }

bool procfs(std::string_view text) {
  invariant(os::field_of(text, "Uid").find('\n') == std::string_view::npos, "a field is one line");
  const Result<os::ProcessStat> stat = os::parse_stat(text);
  invariant(!stat || printable(stat->name) == stat->name, "a process's name is safe to show");
  return accepted(stat);
}

bool cgroups(std::string_view text) {
  const std::vector<std::string> names = core::cgroups_in(text);
  for (const std::string& name : names) {
    invariant(name.starts_with('/') ? name.size() > 1 : core::is_pod_uid(name.substr(4)),
              "a name is a path below the root, or a pod's");
  }
  return !names.empty();
}

bool url(std::string_view text) {
  const Result<cli::Url> read = cli::parse_url(text);
  if (read) {
    const std::string all = read->host + read->port + read->target;
    invariant(read->target.starts_with('/') && all.find_first_of(" \r\n") == std::string::npos,
              "a URL makes one request line");
  }
  return accepted(read);
}

// Whether the engine has a size setting that fits a grant of a tenth of the GPU.
bool fits(const cli::Invocation& call) {
  const std::vector<cli::GrantedGpu> gpus(2, {8 * kGiB, 80 * kGiB, 70 * kGiB, 0.99});
  const auto& [kind, names] = *call.engine->settings.begin();
  const std::optional<cli::Invocation::Value> given = call.value(names);
  const bool is_kept =
      given && accepted(cli::check_setting(kind, gpus, given->origin, given->text));
  invariant(!is_kept || kind != cli::SizeSetting::kShareOfTotal ||
                std::strtod(given->text.c_str(), nullptr) <= 0.1,
            "a size setting stays within the grant");
  return is_kept;
}

// A command line, with "~" for a space within a word.
bool engine(std::string_view text) {
  cli::Argv words;
  for (const std::string_view word : split(text, " ")) {
    std::ranges::replace(words.emplace_back(word), '~', ' ');
  }
  return std::ranges::any_of(cli::recognise(shipped_table(), words).calls, fits);
}

bool script(std::string_view text) {
  return std::ranges::any_of(
      cli::recognise(shipped_table(), {"sh", "-c", std::string(text), "sh", "m"}).calls, fits);
}

bool engine_table(std::string_view text) {
  cli::EngineTable table = shipped_table();
  if (!accepted(cli::add_engines(table, "file", text))) {
    return false;
  }
  return std::ranges::none_of(
      cli::recognise(table, {"mine", "serve", "--fit=off"}).calls,
      [](const cli::Invocation& call) { return call.any_of(call.engine->bypasses).has_value(); });
}

bool engine_config(std::string_view text) {
  cli::Invocation call{.engine = *shipped_table().named("vllm")};
  return accepted(call.parse_config("file", std::string(text))) && fits(call);
}

}  // namespace

std::vector<Target> targets() {
  std::vector<Target> all = {
      {"text", plain_text, {"plain", "mod\u00e8le \u6a21\u578b \U0001f642", "\x1b[2J"}},
      {"size", size, {"20GiB", "1.5 gb", "1_048_576B", "18446744073709551615", "16383.99PiB"}},
      {"duration", duration, {"500ms", "1h30m", "1.5 min", "3650d", "0"}},
      {"capability", capability, {"9.0", "12.1", "9"}},
      {"grant_id", grant_id, {"3-17", "8388607-1099511627775"}},
      {"selector", selector, {"1", "GPU-6f1c", "00000000:1B:00.0", "43:00.0"}},
      {"toml",
       toml,
       {"a.b.'c' = {d = [[1.5, 2e3], []], e = \"\\u00e8\\\"\"} # [.\n[[f.g]]\nh = 0x1f\n",
        "\xef\xbb\xbf[a]\r\nb = '''\n.'.''''\r\nc = \"\"\"\\\n  x\"\"\"\nd = "
        "2025-01-02T03:04:05.6Z\n",
        "size = '2GiB'\ntime = '5m'\nshare = 0.85\nxids = [48, 79]\nnames = ['a']\non = true\n"}},
      {"classes",
       classes,
       {file("classes/gb10/HARDWARE.toml"), file("classes/b200/HARDWARE.toml"),
        "[hardware]\ninherits = 'b'\n\f" + file("classes/hopper/HARDWARE.toml")}},
      {"config",
       config,
       {file("config.toml"),
        "[daemon]\nsample_interval = '1s'\nlog_level = 'info'\n[defaults]\nlimit = 'auto'\n"
        "headroom = '500MiB'\nfraction = 0.9\nmax_active_attempts = 8\nlane_count = 9\n"
        "[[device]]\nmatch = 'GPU-6f1c'\npartition = '40GiB'\nlimit = '30GiB'\nclass = 'hopper'\n"
        "backend_reserve = '1GiB'\nenabled = true\n",
        "[access]\npriority_ceiling = 1\nadmin_group = '7'\nquotas = {1000 = '8GiB'}\n"
        "[metrics]\nlisten = '[::1]:9402'\n[health]\nfatal_xids = [48]\n[limits]\nwaiters = "
        "9000\n"}},
      {"machine", machine, {file("machines/gb10.toml"), file("machines/workstation.toml")}},
      {"generations", generations, {"backend = 3\n[devices]\n\"GPU-6f1c\" = 2\n"}},
      {"procfs",
       procfs,
       {"41 (a) (b c) S 1 41 41 0 -1 4194560 9 0 0 0 1 2 0 0 20 0 1 0 777 1 2\nUid:\t1\t2\n"}},
      {"cgroups",
       cgroups,
       {"4:memory:/kubepods/pod0123456789abcdef0123456789abcdef/c\n0::/\n",
        "0::/kubepods-pod0a1b2c3d_0000_4000_8000_00000000000a.slice/c.scope\n"}},
      {"url", url, {"http://127.0.0.1:8000/health", "HTTP://[::1]/a?b=c", "http://localhost"}},
      {"engine",
       engine,
       {"vllm serve m --gpu-memory-utilization 0.05",
        "env A=1 llama-server --fit-target 70000,70000",
        "uv run python3 -u -m sglang.launch_server --mem-fraction-static 0.01",
        "apptainer exec v.sif bash -lc cd~x;~vllm~serve~--gpu_mem=0.1"}},
      {"script",
       script,
       {"A=(--gpu-mem '0.1') # x\ncat <<E\nx\nE\n${V:-vllm} serve \"$1\" \"${A[@]}\" 2>&1",
        "if [ $(id) ]; then cd x; vllm \\\n serve \"$@\" --gpu-mem=0.1 | tee >l; fi"}},
      {"engine_table",
       engine_table,
       {file("engines.toml"), "[mine]\ncommands = ['mine serve']\nbypasses = ['--fit=no|0']\n"}},
      {"engine_config",
       engine_config,
       {"gpu-memory-utilization: 0.05 # a tenth\r\nport: '1'\n",
        "a: &a {gpu_mem: 0.1}\n<<: [*a]\nb: [1, {c: no}]\n"}},
  };
  std::ranges::move(serve_targets(), std::back_inserter(all));
  return all;
}

}  // namespace fuzz
}  // namespace gpuadmit
