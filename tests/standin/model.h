// What the stand-in knows about its pretend GPUs, and how it finds races.
//
// The GPU lags for ever: queued work counts as done only once the host has waited for it. Each stream has a vector
// clock that says how much of every stream's work is sure to precede its next operation. Two accesses to the same
// memory race if one of them writes and neither is sure to precede the other.
#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

constexpr int DEVICE_COUNT = 2;

// Device addresses come from a range that faults on any access, so host code that reads one crashes as it would on
// a real GPU. The values lie this many bytes higher.
constexpr size_t SHADOW_OFFSET = 1ul << 37;

// For each stream's number, how many of its operations are known to be done.
using Clock = std::map<int, long>;

inline void join(Clock& into, const Clock& other) {
  for (auto [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

// CUDA's headers leave these two undefined, and hand out pointers to them.
struct CUstream_st {
  int id;
  Clock clock;
};

struct CUevent_st {
  Clock clock;
  int times_polled = 0;
};

struct Block {
  size_t size;
  int device;
};

using Blocks = std::map<char*, Block>;

inline const Block* block_at(const Blocks& blocks, const void* address) {
  auto after = blocks.upper_bound((char*)address);
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return address < start + block.size ? &block : nullptr;
}

// A read or write of device memory that is still queued.
struct Access {
  uintptr_t start, end;
  int stream;
  long tick;
  bool writes;
  std::string operation;

  std::string describe() const {
    return operation + (writes ? " writes" : " reads") + " on stream " + std::to_string(stream);
  }
};

// An upload from pinned memory that is still queued. A real GPU would read the memory only later.
struct Upload {
  const char* source;
  std::string content;
  int stream;
  long tick;
};

struct Machine {
  std::recursive_mutex mutex;

  char* addresses = (char*)mmap(0, 2 * SHADOW_OFFSET, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  size_t addresses_used = 0;  // never reused, so a stale pointer cannot hit a new block
  size_t capacity = 8ul << 30;
  size_t allocated[DEVICE_COUNT] = {};
  Blocks device_blocks, pinned_blocks;

  bool has_context[DEVICE_COUNT] = {};
  CUstream_st default_streams[DEVICE_COUNT] = {{0}, {1}};
  int stream_count = DEVICE_COUNT;

  Clock waited_for;  // by the host
  std::vector<Access> accesses;
  std::vector<Upload> uploads;

  std::string faults;  // one a line
  long launches = 0, copies = 0, calls_off_main_thread = 0;
  pthread_t main_thread = pthread_self();

  bool is_device_address(const void* address) const {
    return address >= addresses && address < addresses + SHADOW_OFFSET;
  }

  char* values_at(const void* address) const {
    return (char*)address + (is_device_address(address) ? SHADOW_OFFSET : 0);
  }

  // Queues one operation, which follows all that the host has waited for.
  CUstream_st& enqueue(CUstream_st& stream) {
    join(stream.clock, waited_for);
    stream.clock[stream.id]++;
    return stream;
  }

  // Notes that the stream's latest operation uses this memory.
  void access(CUstream_st& stream, const void* address, size_t size, bool writes, const char* operation) {
    Access now{(uintptr_t)address, (uintptr_t)address + size, stream.id, stream.clock[stream.id], writes, operation};
    for (auto& earlier : accesses) {
      bool overlaps = earlier.start < now.end && now.start < earlier.end;
      bool precedes = earlier.tick <= stream.clock[earlier.stream];
      if (overlaps && !precedes && (writes || earlier.writes)) {
        faults += "race: " + now.describe() + " what " + earlier.describe() + "\n";
      }
    }
    std::erase_if(accesses, [&](auto& earlier) {
      return earlier.stream == now.stream && earlier.writes == writes && earlier.start == now.start &&
             earlier.end == now.end;
    });
    accesses.push_back(now);
  }

  // The host waits until all that this clock covers is done.
  void wait_for(const Clock& clock) {
    join(waited_for, clock);
    std::erase_if(accesses, [&](auto& access) { return access.tick <= waited_for[access.stream]; });
    std::erase_if(uploads, [&](auto& upload) {
      if (upload.tick > waited_for[upload.stream]) return false;
      if (memcmp(upload.source, upload.content.data(), upload.content.size())) {
        faults += "pinned memory changed while its upload was queued\n";
      }
      return true;
    });
  }

  void wait_for_all() {
    Clock all;
    for (auto& access : accesses) join(all, {{access.stream, access.tick}});
    wait_for(all);
  }

  bool is_done(const Clock& clock) {
    for (auto [stream, tick] : clock) {
      if (tick > waited_for[stream]) return false;
    }
    return true;
  }
};
