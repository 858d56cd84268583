#include "server/agents/unused_pages.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace planetrace {
namespace {

TEST(UnusedPagesTest, APageGoesBackWithTheLastOfItsChunksAndNoSooner) {
  std::mt19937 random(1);
  for (const uint32_t page_bytes : {4U << 10, 16U << 10, 64U << 10}) {
    for (const uint32_t total : {abi::kMinBufferBytes, 1U << 20, 3'000'000U}) {
      const abi::Layout layout(total);
      std::vector<uint32_t> order(layout.chunks);
      std::iota(order.begin(), order.end(), 0);
      std::shuffle(order.begin(), order.end(), random);
      std::vector<bool> is_unused(layout.chunks);
      std::vector<uint32_t> unused_bytes(total / page_bytes + 1);  // Of each page.
      std::vector<bool> is_given_back(unused_bytes.size());
      for (const uint32_t chunk : order) {
        is_unused[chunk] = true;
        for (uint32_t at = 0; at < layout.ChunkBytes(chunk); at += abi::kSmallChunkBytes) {
          unused_bytes[(layout.ChunkAt(chunk) + at) / page_bytes] += abi::kSmallChunkBytes;
        }
        const PageRange pages = UnusedPagesOf(layout, is_unused, chunk, page_bytes);
        ASSERT_TRUE(pages.begin % page_bytes == 0 && pages.end % page_bytes == 0);
        for (uint32_t at = pages.begin; at != pages.end; at += page_bytes) {
          is_given_back.at(at / page_bytes) = true;
        }
        for (size_t page = 0; page < unused_bytes.size(); ++page) {
          ASSERT_EQ(is_given_back[page], unused_bytes[page] == page_bytes)
              << "page " << page << " of " << page_bytes << " bytes, in " << total;
        }
      }
    }
  }
}

}  // namespace
}  // namespace planetrace
