#include "runtime/decode/state/page_pool.hpp"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

namespace everkernel::detail {
namespace {

bool same_bits(const Embedding& one, const Embedding& other) {
  return one == other || std::memcmp(one->data(), other->data(), one->size() * sizeof(float)) == 0;
}

std::string_view scope_of(const PageContent& content) { return content.index == 0 ? text_of(content.scope) : ""; }

}  // namespace

PagePool::PagePool(std::size_t pages, int page_tokens)
    : page_tokens_(page_tokens), pages_(pages + 1), buckets_(2 * pages + 1, kNone), ids_(pages * page_tokens) {
  pages_.back().before = pages_.back().after = ring_head();
  for (std::int32_t page = 0; page < ring_head(); ++page) link_after(pages_.back().before, page);
}

std::int32_t PagePool::allocate() {
  const std::int32_t page = pages_.back().after;
  if (prefix(page) != 0) ++evictions_;
  hold(page);
  withdraw(page);
  return page;
}

void PagePool::hold(std::int32_t page) {
  Page& held = pages_[page];
  if (held.holders++ > 0) return;
  pages_[held.before].after = held.after;
  pages_[held.after].before = held.before;
  --free_pages_;
}

void PagePool::release(std::int32_t page) {
  if (--pages_[page].holders == 0) link_after(prefix(page) == 0 ? ring_head() : pages_.back().before, page);
}

void PagePool::link_after(std::int32_t before, std::int32_t page) {
  const std::int32_t after = pages_[before].after;
  pages_[page].before = before;
  pages_[page].after = after;
  pages_[before].after = pages_[after].before = page;
  ++free_pages_;
}

std::size_t PagePool::bucket(const PageContent& content) const {
  const std::span ids = ids_of(content);
  const std::string_view bytes(reinterpret_cast<const char*>(ids.data()), ids.size_bytes());
  const std::hash<std::string_view> hash;
  return (hash(bytes) + hash(scope_of(content)) + content.parent) % buckets_.size();
}

std::span<const std::int32_t> PagePool::ids_of(std::int32_t page) const {
  return std::span(ids_).subspan(page * page_tokens_, page_tokens_);
}

std::span<const std::int32_t> PagePool::ids_of(const PageContent& content) const {
  return content.items.ids().subspan(content.index * page_tokens_, page_tokens_);
}

bool PagePool::has(std::int32_t page, const PageContent& content) const {
  const std::span ids = ids_of(content);
  if (pages_[page].parent != content.parent || !std::ranges::equal(ids_of(page), ids)) return false;
  if (text_of(pages_[page].scope) != scope_of(content)) return false;
  for (std::size_t i = 0; i < page_tokens_; ++i) {
    const auto position = static_cast<int>(content.index * page_tokens_ + i);
    if (ids[i] < 0 && !same_bits(embeddings_[page * page_tokens_ + i], content.items.embedding(position))) return false;
  }
  return true;
}

std::int32_t PagePool::find(const PageContent& content) const {
  std::int32_t page = buckets_[bucket(content)];
  while (page != kNone && !has(page, content)) page = pages_[page].next_in_bucket;
  return page;
}

std::uint64_t PagePool::publish(std::int32_t page, const PageContent& content, std::uint64_t step) {
  Page& entry = pages_[page];
  if (entry.prefix != 0) return entry.prefix;
  if (const std::int32_t twin = find(content); twin != kNone) return prefix(twin);

  const std::span ids = ids_of(content);
  std::ranges::copy(ids, &ids_[page * page_tokens_]);
  for (std::size_t i = 0; i < page_tokens_; ++i) {
    const auto position = static_cast<int>(content.index * page_tokens_ + i);
    if (ids[i] < 0) embeddings_[page * page_tokens_ + i] = content.items.embedding(position);
  }
  entry.parent = content.parent;
  entry.step = step;
  entry.bucket = bucket(content);
  if (content.index == 0) entry.scope = content.scope;
  entry.next_in_bucket = std::exchange(buckets_[entry.bucket], page);
  return entry.prefix = ++prefixes_;
}

void PagePool::withdraw(std::int32_t page) {
  Page& entry = pages_[page];
  if (entry.prefix == 0) return;
  std::int32_t* link = &buckets_[entry.bucket];
  while (*link != page) link = &pages_[*link].next_in_bucket;
  *link = entry.next_in_bucket;
  entry.prefix = 0;
  entry.scope.reset();
  if (!embeddings_.empty()) std::fill_n(&embeddings_[page * page_tokens_], page_tokens_, nullptr);
}

}  // namespace everkernel::detail
