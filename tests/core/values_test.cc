// Sizes, durations, capabilities, grant ids, selectors and text.
#include <random>

#include "core/device/selector.h"
#include "tests/core/support.h"

namespace gpuadmit::core {
namespace {

// Each text gives its value.
template <class Value>
void expect_values(Result<Value> (*parse)(std::string_view),
                   std::initializer_list<std::pair<const char*, std::type_identity_t<Value>>> all) {
  for (const auto& [text, value] : all) {
    const Result<Value> parsed = parse(text);
    EXPECT_TRUE(parsed && *parsed == value) << text << ": " << error_of(parsed);
  }
}

// Each text gives an error with these words.
template <class Value>
void expect_errors(Result<Value> (*parse)(std::string_view),
                   std::initializer_list<std::pair<const char*, const char*>> all) {
  for (const auto& [text, words] : all) {
    EXPECT_TRUE(mentions(error_of(parse(text)), words)) << text;
  }
}

TEST(Sizes, AreBinaryUnlessSpelledAsDecimal) {
  expect_values(parse_size, {{"20GiB", 20 * kGiB},
                             {"20Gi", 20 * kGiB},
                             {"20G", 20 * kGiB},
                             {" 20 gib ", 20 * kGiB},
                             {"20GB", 20'000'000'000},
                             {"20gb", 20'000'000'000},
                             {"1.5GiB", 1536 * kMiB},
                             {".5k", 512},
                             {"1048576B", kMiB},
                             {"1_000", 1000},
                             {"0", 0},
                             {"7.000", 7},
                             {"2TiB", 2048 * kGiB},
                             {"0.1GiB", 107374182},
                             {"18446744073709551615", kMaxBytes}});
}

TEST(Sizes, ThatAreWrongSayWhy) {
  expect_errors(parse_size, {{"", "not a size"},
                             {"GiB", "not a size"},
                             {"1.2.3G", "not a size"},
                             {"20 GiBs", "not a size"},
                             {"1e9", "not a size"},
                             {"NaN", "not a size"},
                             {"1 2G", "not a size"},
                             {"-1GiB", "negative"},
                             {"1,5GiB", "comma"},
                             {"18446744073709551616", "too large"},
                             {"16384PiB", "too large"},
                             {"1.5", "whole number"},
                             {"1.0000001B", "whole number"},
                             {"2000000000000.5", "whole number"}});
}

TEST(Sizes, OfARequestNeedAUnitWhenSmall) {
  expect_values(parse_request_size, {{"20B", 20}, {"1048576", kMiB}});
  expect_errors(parse_request_size,
                {{"20", "did you mean 20GiB or 20MiB"}, {"0GiB", "more than 0"}});
}

TEST(Sizes, ArePrintedInTheUnitThatTheyRoundTo) {
  EXPECT_EQ(format_size(1023), "1023 B");
  EXPECT_EQ(format_size(kGiB - 1), "1.0 GiB");
  EXPECT_EQ(format_size(kMaxBytes), "16.0 EiB");
  EXPECT_EQ(format_exact_size(kH100Grantable), "76.1 GiB (81747155019 bytes)");
}

TEST(Sizes, ReadBackToWithinTheirRounding) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 2000; ++i) {
    const Bytes bytes = random() >> (5 + random() % 59);
    ASSERT_EQ(*parse_size(cat(bytes, "B")), bytes);
    const Bytes back = *parse_size(format_size(bytes));
    ASSERT_LE(std::max(back, bytes) - std::min(back, bytes), bytes / 20 + 1) << bytes;
  }
}

TEST(Sizes, SaturateRatherThanWrap) {
  EXPECT_EQ(saturating_add(kMaxBytes - 1, 2), kMaxBytes);
  EXPECT_EQ(saturating_sub(1, 2), 0U);
  EXPECT_EQ(saturating_mul(Bytes{1} << 32U, Bytes{1} << 32U), kMaxBytes);
}

TEST(Durations, NeedAUnitAndMayHaveSeveral) {
  expect_values(parse_duration, {{"500ms", 500ms},
                                 {"30s", 30s},
                                 {"5m", 5min},
                                 {"5 MIN", 5min},
                                 {"1h30m", 90min},
                                 {"1.5h", 90min},
                                 {"2d", 48h},
                                 {"0", 0ms},
                                 {"3650d", kForever}});
  expect_errors(parse_duration, {{"30", "give a unit"},
                                 {"", "give a unit"},
                                 {"1h30", "give a unit"},
                                 {"1w", "give a unit"},
                                 {"-1s", "negative"},
                                 {"3651d", "too long"},
                                 {"99999999999999999999999999999d", "too long"}});
}

TEST(Durations, ArePrintedInTheirTwoLargestUnits) {
  EXPECT_EQ(format_duration(0ms), "0s");
  EXPECT_EQ(format_duration(90min + 5s), "1h30m");
  EXPECT_EQ(format_duration(1h + 5s), "1h");
  EXPECT_EQ(format_duration(1500ms), "1s500ms");
}

TEST(Capabilities, AreMajorAndMinorAndCompareAsNumbers) {
  expect_values(parse_capability, {{"9.0", {9, 0}}, {"9", {9, 0}}, {" 12.1", {12, 1}}});
  for (const char* text : {"", "90", "sm_90", "9.", ".5", "9.0.1", "0.5", "-9.0"}) {
    EXPECT_TRUE(mentions(error_of(parse_capability(text)), "like 9.0")) << text;
  }
  EXPECT_LT(*parse_capability("9.0"), *parse_capability("10.0"));
}

TEST(GrantIds, ReadBackAndRefuseWhatWouldOverflow) {
  EXPECT_EQ(format_grant_id(*parse_grant_id(" 3-17\n")), "3-17");
  EXPECT_LT(*parse_grant_id("3-99"), *parse_grant_id("4-1"));
  for (const char* text : {"", "17", "3-", "-17", "3-17-1", "8388608-1", "1-1099511627776"}) {
    EXPECT_TRUE(mentions(error_of(parse_grant_id(text)), "not a grant id")) << text;
  }
}

TEST(PciAddresses, HaveOneNormalForm) {
  for (const char* text : {"00000000:1B:00.0", "0000:1b:00.0", "1b:00.0", "0:1b:0.0"}) {
    EXPECT_EQ(normal_pci_address(text), "0000:1b:00.0") << text;
  }
  EXPECT_EQ(normal_pci_address("0001000F:01:00.0"), "1000f:01:00.0");
}

TEST(PciAddresses, WithAPartMissingNameNoOtherDevice) {
  for (const char* text : {"0000:1b:00.", "0000:1b:00", "0000::1b.0", "1b.00:0", "0:0:1b:0",
                           "100:00.0", "1b:20.0", "1b:00.8", ":1b:00.0", ""}) {
    EXPECT_EQ(normal_pci_address(text), std::nullopt) << text;
  }
}

Result<std::size_t> select_of_three(std::string_view text) {
  return select_device(text, {{"GPU-6f1c0000-aaaa", 0, "0000:1b:00.0"},
                              {"GPU-6f1d0000-bbbb", 1, "0000:43:00.0"},
                              {"GPU-12345678-cccc", 2, "0000:52:00.0"}});
}

TEST(Selectors, TakeAnOrdinalAUuidPrefixOrAnAddress) {
  expect_values(select_of_three, {{"1", 1},
                                  {"GPU-6F1D", 1},
                                  {"6f1c", 0},
                                  {"gpu-1", 2},
                                  {"1234", 2},
                                  {"GPU-6f1d0000-bbbb", 1},
                                  {"52:00.0", 2},
                                  {" 0 ", 0}});
}

TEST(Selectors, ThatNameNoneOrSeveralSaySo) {
  expect_errors(select_of_three, {{"3", "names no GPU"},
                                  {"123", "names no GPU"},
                                  {"GPU-6f1", "GPU-6f1c0000-aaaa, GPU-6f1d0000-bbbb"},
                                  {"GPU-", "not an ordinal"},
                                  {"", "not an ordinal"},
                                  {"-1", "not an ordinal"},
                                  {"cuda:0", "not an ordinal"}});
}

TEST(Text, ThatCouldSteerATerminalIsSpelledOut) {
  EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(printable(std::string({'\xe2', '\x80', '\xae'})), "\\xe2\\x80\\xae");
  EXPECT_EQ(printable("\xc2\x9b"), "\\xc2\\x9b");
  EXPECT_EQ(printable("mod\u00e8le \u6a21\u578b"), "mod\u00e8le \u6a21\u578b");
}

TEST(Text, IsUtf8OnlyInItsShortestForm) {
  EXPECT_TRUE(is_utf8("\xf0\x9f\x99\x82"));
  for (const char* text :
       {"\xc0\x80", "\xe0\x80\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82", "\x80"}) {
    EXPECT_FALSE(is_utf8(text)) << printable(text);
  }
}

TEST(Text, InQuotesIsCutShortAndStaysValid) {
  const std::string head(79, 'a');
  EXPECT_EQ(quote(head + "\u00e8 and more"), "\"" + head + "\\xc3...\"");
}

TEST(Text, SplitsJoinsAndFindsTheNearestWord) {
  EXPECT_EQ(split(" a  b,c", " ,"), (std::vector<std::string_view>{"a", "b", "c"}));
  EXPECT_EQ(join({"a", "", "b"}, "-"), "a--b");
  EXPECT_EQ(trim(" \r\n"), "");
  EXPECT_EQ(nearest("Head_Room", {"limit", "headroom", "fallback"}), "headroom");
  EXPECT_EQ(parse_integer<std::uint16_t>("65536"), std::nullopt);
}

}  // namespace
}  // namespace gpuadmit::core
