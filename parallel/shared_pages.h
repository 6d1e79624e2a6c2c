#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace volley {

// Memory that other processes of this user on this host can open by its name, until its maker withdraws that.
class SharedPages {
 public:
  // Both are empty if the system refuses.
  static SharedPages make(size_t bytes);
  static SharedPages open(const std::string& name, size_t bytes);

  std::span<std::byte> bytes() const { return {data_.get(), data_ ? size_ : 0}; }
  std::string name() const { return name_ ? *name_ : ""; }
  void withdraw_name() { name_.reset(); }

 private:
  void map(int descriptor, size_t bytes);

  std::unique_ptr<std::byte, std::function<void(std::byte*)>> data_;
  size_t size_ = 0;
  std::shared_ptr<const std::string> name_;
};

}  // namespace volley
