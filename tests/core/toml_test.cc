// The TOML reader, and the driver terms that it reads.
#include <random>

#include "core/base/toml_reader.h"
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

constexpr DriverTerms kHopper{kGiB, 16, false, 0.99};

// A [memory] table with its keys on lines 2 to 5.
std::string memory_table(const char* ceiling = "0.99", const char* per_mille = "16",
                         const char* fixed = "1_073_741_824", const char* unified = "false") {
  return cat("[memory]\ndriver_fixed_bytes = ", fixed, "\ndriver_budget_per_mille = ", per_mille,
             "\nunified = ", unified, "\nutil_ceiling = ", ceiling, "\n");
}

testing::AssertionResult reads_as_hopper(const std::string& text) {
  const auto terms = DriverTerms::parse("x", text);
  return testing::AssertionResult(terms && *terms == kHopper)
         << (terms ? "other terms" : terms.error().message());
}

std::string terms_error(const std::string& text) {
  const auto terms = DriverTerms::parse("x", text);
  return terms ? "no error" : terms.error().message("F");
}

std::string first_error(const TomlTable& table) {
  return table.error() ? table.error()->message("F") : "no error";
}

std::string times(std::size_t count, std::string_view piece) {
  std::string text;
  for (std::size_t i = 0; i < count; ++i) {
    text += piece;
  }
  return text;
}

TEST(DriverShare, DividesBeforeItMultiplies) {
  EXPECT_EQ(kHopper.bytes(0, 0), kGiB);
  EXPECT_EQ(kHopper.bytes(999, 0), kGiB);
  EXPECT_EQ(kHopper.bytes(1999, 7), kGiB + 16 + 7);
  EXPECT_EQ(kHopper.bytes(84167578091, 0), 2420423072U);
}

TEST(DriverShare, Saturates) {
  EXPECT_EQ(kHopper.bytes(0, kMaxBytes), kMaxBytes);
  EXPECT_EQ((DriverTerms{kGiB, 1000}.bytes(kMaxBytes, 0)), kMaxBytes);
}

TEST(DriverShare, LargestBudgetFitsAndOneByteMoreDoesNot) {
  std::mt19937_64 random(2);
  for (int i = 0; i < 5000; ++i) {
    const DriverTerms terms{0, random() % 1001};
    const Bytes room = random() >> (16 + random() % 48);
    const Bytes budget = terms.largest_budget(room);
    ASSERT_LE(budget + terms.bytes(budget, 0), room);
    ASSERT_GT(budget + 1 + terms.bytes(budget + 1, 0), room);
  }
}

TEST(Terms, AreReadInEverySpellingOfATable) {
  EXPECT_TRUE(reads_as_hopper(memory_table()));
  EXPECT_TRUE(reads_as_hopper(memory_table("99e-2", "16.0", "\"1GiB\"")));
  EXPECT_TRUE(reads_as_hopper(
      "memory.driver_fixed_bytes = 0x4000_0000\nmemory.driver_budget_per_mille = 16\n"
      "memory.unified = false\n\"memory\".'util_ceiling' = 0.99"));
  EXPECT_TRUE(reads_as_hopper(
      "memory = {driver_fixed_bytes = 1073741824, driver_budget_per_mille = 16, unified = false, "
      "util_ceiling = 0.99}"));
  EXPECT_EQ(DriverTerms::parse("x", memory_table("1"))->util_ceiling, 1.0);
}

TEST(Terms, AreReadFromAFileSavedOnWindows) {
  std::string text = "\xef\xbb\xbf";
  for (const char letter : memory_table()) {
    text += letter == '\n' ? "\r\n" : std::string(1, letter);
  }
  EXPECT_TRUE(reads_as_hopper(text));
  EXPECT_EQ(terms_error(text + "extra = 1\r\n").substr(0, 18), "F:6: memory.extra:");
  EXPECT_TRUE(mentions(terms_error("\xff\xfe[ m"), "UTF-16"));
}

TEST(Terms, AreFoundAmongOtherToolsTables) {
  std::string text = "[hardware]\nname = \"x\"\nmemory_gb = 80\n";
  for (int i = 0; text.size() < 25'000; ++i) {
    text +=
        cat("# It's tuned \u2014 see [memory] ", times(40, "."), times(40, "["), "\n[kernel.k", i,
            ".memory]\nunified = 3\ntiles = [[1.5, 2.5], [3.5]]\nwhen = 2025-01-02T03:04:05.6Z\n",
            "notes = \"\"\"\n[memory]\n\\\"\"\" ", times(40, "a."), "\"\"\"\"\npath = 'C:\\'\n");
  }
  EXPECT_TRUE(reads_as_hopper(text + memory_table() + "[[bench]]\nutil_ceiling = 7\n"));
}

TEST(Terms, ThatAreWrongNameTheClassKeyAndLine) {
  const auto terms = DriverTerms::parse("hopper", "\n" + memory_table("0.99", "1001"));
  ASSERT_FALSE(terms);
  EXPECT_EQ(terms.error().class_name, "hopper");
  EXPECT_EQ(terms.error().key, "memory.driver_budget_per_mille");
  EXPECT_EQ(terms.error().line, 4U);
  EXPECT_EQ(terms.error().problem, "is 1001, and must be at most 1000");
}

TEST(Terms, NeedAllFourKeysAndTakeNoOther) {
  const std::string whole = memory_table();
  for (const char* key :
       {"driver_fixed_bytes", "driver_budget_per_mille", "unified", "util_ceiling"}) {
    EXPECT_TRUE(mentions(terms_error(std::string(whole).insert(whole.find(key), "#")),
                         cat("F:1: memory.", key, ": is required")));
  }
  EXPECT_TRUE(
      mentions(terms_error(whole + "util_celing = 1"),
               "F:6: memory.util_celing: unknown key; the nearest known key is \"util_ceiling\""));
  EXPECT_TRUE(mentions(terms_error(""), "memory: is required"));
  EXPECT_TRUE(mentions(terms_error("memory = 3"), "must be a table"));
  EXPECT_TRUE(mentions(terms_error(whole + "unified = true"), "F:6: "));
}

TEST(Terms, RefuseACeilingOutsideZeroToOne) {
  for (const char* ceiling : {"0", "0.0", "-0.5", "1.01", "nan", "inf", "true", "[0.5]"}) {
    EXPECT_TRUE(mentions(terms_error(memory_table(ceiling)), "F:5: memory.util_ceiling: must be"));
  }
}

TEST(Terms, RefuseNumbersThatAreNotWholeOrNotInRange) {
  for (const char* fixed : {"-1", "1.5", "nan", "1e30", "true", "\"much\""}) {
    EXPECT_TRUE(
        mentions(terms_error(memory_table("1", "16", fixed)), "F:2: memory.driver_fixed_bytes"));
  }
  EXPECT_TRUE(mentions(terms_error(memory_table("1", "16", "99999999999999999999")), "F:2: "));
  EXPECT_TRUE(mentions(terms_error(memory_table("1", "16", "1", "1")), "true or false"));
}

TEST(Toml, GuessesWhatACommonSlipMeant) {
  EXPECT_TRUE(
      mentions(terms_error(memory_table("0,85")), "F:5: util_ceiling: \"0,85\" has a comma"));
  EXPECT_TRUE(mentions(terms_error(memory_table("85")), "85% is 0.85"));
  EXPECT_TRUE(mentions(terms_error(memory_table("1", "16", "0.9")), "a size in quotes, like"));
  EXPECT_TRUE(mentions(terms_error(memory_table("85%")), "is a percentage"));
  EXPECT_TRUE(mentions(terms_error(memory_table("\"0.85\"")), "without quotes"));
  EXPECT_TRUE(mentions(terms_error(memory_table("1", "16", "1GiB")), "needs quotes: \"1GiB\""));
  EXPECT_TRUE(mentions(terms_error(memory_table("1", "16", "\u201c1GiB\u201d")), "curly quotes"));
}

TEST(Toml, RefusesNestingThatWouldOverflowTheStack) {
  for (const std::string& deep : {times(100'000, "a.") + "a = 1", "[" + times(100'000, "a.") + "a]",
                                  "a = " + times(100'000, "["), "a = " + times(100'000, "{a="),
                                  "b = \"#\"\n" + times(100'000, "'='.") + "a = 1"}) {
    EXPECT_TRUE(mentions(first_error(TomlTable::parse(deep)), "nested more than 32 deep"));
  }
  EXPECT_EQ(first_error(TomlTable::parse(times(31, "a.") + "a = 1.5")), "no error");
  EXPECT_EQ(first_error(TomlTable::parse("a = " + times(32, "[") + times(32, "]"))), "no error");
}

// A toml++ 3.3 that was built with its assertions on aborts at most of these.
TEST(Toml, ThatIsBrokenInOddPlacesIsAnErrorAndNoCrash) {
  for (const char* text :
       {"[[[a]]]", "[=", "[.]", "a = [}", "a = 2025-01-02Tx3:04:05", "\u00e8 = 1"}) {
    EXPECT_TRUE(mentions(first_error(TomlTable::parse(text)), "F:1: ")) << text;
  }
}

TEST(Toml, RefusesAHugeFile) {
  EXPECT_EQ(first_error(TomlTable::parse(std::string(kMaxTomlBytes + 1, ' '))),
            "F: is larger than 1.0 MiB");
}

TEST(Toml, ReadsEachTypeOfValue) {
  const TomlTable root = TomlTable::parse(
      "size = '2GiB'\ntime = '5m'\nnumber = 12.1\nwhole = 10\nxids = [48, 79]\nnames = ['a']\n"
      "limit = ' AUTO'\n[[device]]\n[[device]]\nmatch = 'x'\n");
  EXPECT_EQ(root.size("size"), 2 * kGiB);
  EXPECT_TRUE(root.duration("time") == 5min);
  EXPECT_TRUE(root.version("number", parse_capability) == (Capability{12, 1}));
  EXPECT_TRUE(root.version("whole", parse_capability) == (Capability{10, 0}));
  EXPECT_EQ(root.counts("xids"), (std::vector<std::uint32_t>{48, 79}));
  EXPECT_EQ(root.texts("names"), std::vector<std::string>{"a"});
  EXPECT_TRUE(root.is_word("limit", "auto"));
  EXPECT_EQ(root.tables("device").at(1).line("match"), 10U);
  EXPECT_EQ(root.table("absent").size("size"), std::nullopt);
  EXPECT_EQ(first_error(root), "no error");
}

TEST(Toml, KeepsTheFirstError) {
  const TomlTable root = TomlTable::parse("[a]\ntime = 5\n[device]\n");
  EXPECT_FALSE(root.table("a").duration("time"));
  EXPECT_TRUE(root.tables("device").empty());
  EXPECT_EQ(first_error(root), "F:2: a.time: must be a duration in quotes, like \"1s\"");
}

TEST(Toml, RefusesAListWithAnItemOfAnotherKind) {
  for (const char* list :
       {"[1, true]", "[-1]", "[4294967296]", "[1.5]", "['1']", "[nan]", "[1e300]", "1"}) {
    const TomlTable root = TomlTable::parse(cat("xids = ", list));
    EXPECT_FALSE(root.counts("xids")) << list;
    EXPECT_EQ(first_error(root), "F:1: xids: must be a list of whole numbers");
  }
}

}  // namespace
}  // namespace gpuadmit::core
