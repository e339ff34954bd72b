// Work on torch's threads, and scratch memory.
#pragma once

#include <atomic>
#include <new>
#include <thread>

#include "vector.h"

namespace hj {
namespace {

// Each thread keeps a stack of scratch memory, since faulting in fresh pages can cost more than a call's
// work. Nothing in it outlives a call.
class Scratch {
 public:
  Scratch(const Scratch&) = delete;

 protected:
  __attribute__((noinline)) explicit Scratch(std::size_t bytes) {
    thread_local Stack stack;
    stack_ = &stack, size_ = round_up(bytes, 64);
    if (size_ <= Stack::kSize - stack.used) {
      if (!stack.memory) stack.memory = ::operator new(Stack::kSize + 63);
      data_ = aligned(stack.memory) + stack.used;
      stack.used += size_;
    } else {
      data_ = aligned(heap_ = ::operator new(size_ + 63));
    }
  }

  ~Scratch() {
    if (heap_) {
      ::operator delete(heap_);
    } else {
      stack_->used -= size_;
    }
  }

  char* data_;

 private:
  struct Stack {
    static constexpr std::size_t kSize = 12 << 20;
    void* memory = nullptr;
    std::size_t used = 0;
    ~Stack() { ::operator delete(memory); }
  };

  static char* aligned(void* p) { return static_cast<char*>(p) + -reinterpret_cast<std::uintptr_t>(p) % 64; }

  Stack* stack_;
  std::size_t size_;
  void* heap_ = nullptr;
};

// Uninitialised and aligned, with room to overrun by two vectors. Buffers must be freed in reverse order, by
// the thread that made them.
template <class T = Real>
struct Buffer : Scratch {
  explicit Buffer(Size count) : Scratch(count * sizeof(T) + 2 * HJ_BYTES) {}
  operator T*() const { return reinterpret_cast<T*>(data_); }
};

template <class T>
void zero(T* data, Size count) {
  if (data) std::memset(data, 0, count * sizeof(T));
}

struct Range {
  Size first, count;
};

// One of `parts` nearly equal ranges that start on multiples of `unit`. None is empty if there are enough
// units.
inline Range share(Size total, Size part, Size parts, Size unit = 1) {
  const Size units = ceil_div(total, unit), first = units * part / parts * unit;
  return {first, least(units * (part + 1) / parts * unit, total) - first};
}

// The threads that may work on something.
struct Team {
  const Call* call;
  Size size;

  // Fewer threads for a job of few cycles, since waking a thread takes time too.
  Team sized_for(double cycles) const {
    constexpr double kCyclesPerThread = 15000;
    return {call, cycles >= size * kCyclesPerThread ? size : most(1, cycles / kCyclesPerThread)};
  }

  Team alone() const { return {call, 1}; }

  // A free thread takes the next job, so a job's result must not depend on which thread runs it, or when.
  template <class Job>
  void run(Size jobs, const Job& job) const {
    run(jobs, &job, [](const void* context, Size j) { (*static_cast<const Job*>(context))(j); });
  }

  // Calls job(range) on ranges that cover `total`, a few for each thread.
  template <class Job>
  void split(Size total, Size unit, const Job& job) const {
    const Size parts = size == 1 ? 1 : least(4 * size, ceil_div(total, unit));
    run(parts, [&](Size part) { job(share(total, part, parts, unit)); });
  }

 private:
  __attribute__((noinline)) void run(Size jobs, const void* context, void (*job)(const void*, Size)) const {
    if (size == 1 || jobs == 1) {
      for (Size j = 0; j < jobs; ++j) job(context, j);
      return;
    }
    struct Queue {
      Size jobs;
      const void* context;
      void (*job)(const void*, Size);
      Signals* signals;
      std::thread::id caller = std::this_thread::get_id();
      std::atomic<Size> next{0}, finished{0};
      std::atomic<bool> failed{false};
    } queue{jobs, context, job, call->signals};
    const auto work = [](Size, Size, void* shared) {
      Queue& q = *static_cast<Queue*>(shared);
      try {
        for (Size j; (j = q.next++) < q.jobs; ++q.finished) q.job(q.context, j);
      } catch (const std::bad_alloc&) {
        q.failed = true;
      } catch (const Interrupted&) {
        return;
      }
      // Only the calling thread can notice a signal, so it keeps looking while the others finish.
      if (q.signals && std::this_thread::get_id() == q.caller)
        while (q.finished < q.jobs && !q.failed && !q.signals->interrupted()) std::this_thread::yield();
    };
    if (call->parallel_for(0, least(size, jobs), 1, work, &queue) != 0 || queue.failed)
      throw std::bad_alloc();
    if (call->signals && call->signals->interrupted()) throw Interrupted();
  }
};

inline void fill(Team team, Real* data, Size count, Real value) {
  if (!data) return;
  team.sized_for(count / 4).split(count, 1024, [=](Range range) {
    if (value == 0) return zero(data + range.first, range.count);
    for (Size k = 0; k < range.count; ++k) data[range.first + k] = value;
  });
}

}  // namespace
}  // namespace hj
