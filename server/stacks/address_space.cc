#include "server/stacks/address_space.h"

namespace planetrace {

std::shared_ptr<NativeModule> AddressSpace::ModuleOf(const MappedFile& file) const {
  const abi::Mapping& mapping = file.mapping;
  if (mapping.kind == abi::Mapping::Kind::kVdso) return NativeModule::ShareVdso(mapping.header);
  if (mapping.kind != abi::Mapping::Kind::kFile || mapping.lacks_file != 0 || !files_.open) {
    return nullptr;
  }
  return NativeModule::Share(files_.open(file), mapping.header, file.path, files_.user);
}

void AddressSpace::Add(const MappedFile& file) {
  constexpr size_t kMostRegions = 8192;
  const abi::Mapping& mapping = file.mapping;
  // Before the regions that it replaces go, one of which may hold the same module.
  std::shared_ptr<NativeModule> module = ModuleOf(file);
  auto overlap = regions_.upper_bound(mapping.start);
  while (overlap != regions_.end() && overlap->second.start < mapping.end) {
    overlap = regions_.erase(overlap);
  }
  // No record says that a mapping has gone. Those of generated code are the ones that pile up.
  if (regions_.size() >= kMostRegions) {
    std::erase_if(regions_, [](const auto& region) { return region.second.module == nullptr; });
    if (regions_.size() >= kMostRegions) return;
  }
  static const auto& generated = *new NativeFrame(FrameOfLibrary("(generated code)"));
  const bool is_generated = mapping.kind == abi::Mapping::Kind::kAnonymous || file.path.empty();
  regions_[mapping.end] = {mapping.start, mapping.offset, std::move(module),
                           is_generated ? generated : FrameOfLibrary(file.path)};
}

AddressSpace::Location AddressSpace::Locate(uint64_t address) const {
  const auto found = regions_.upper_bound(address);
  if (found == regions_.end() || address < found->second.start) return {};
  const Region& region = found->second;
  const std::optional<uint64_t> linked =
      region.module == nullptr
          ? std::nullopt
          : region.module->file().AddressOfCodeAt(address - region.start + region.offset);
  return {linked ? region.module.get() : nullptr, linked.value_or(0), &region.library};
}

}  // namespace planetrace
