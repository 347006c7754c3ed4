// Copies several contiguous arrays in one launch, since a launch costs the host more than a batch costs the GPU.
// A row of blocks owns an array, and moves it in the widest pieces that its source is aligned for.
#include "common.cuh"
#include "generated.cuh"

struct Copy {
    unsigned char* target;  // Aligned to 16 bytes.
    const unsigned char* source;
    int64 bytes;
};

struct Arguments {
    Copy copies[MAX_COPIES];
};

// Goes on from byte `done`, and returns how far it got.
template <class Piece>
DEVICE int64 copy_pieces(const Copy& copy, int64 done) {
    constexpr int64 SIZE = sizeof(Piece);
    if (reinterpret_cast<uint64>(copy.source) % SIZE) return done;
    const int64 end = copy.bytes / SIZE * SIZE;
    for (int64 at = done + global_thread_id() * SIZE; at < end; at += global_thread_count() * SIZE) {
        store(copy.target + at, load<Piece>(copy.source + at));
    }
    return end;
}

KERNEL(copy_many, Arguments, 4) {
    const Copy copy = args.copies[blockIdx.y];
    copy_pieces<unsigned char>(copy, copy_pieces<uint32>(copy, copy_pieces<Vector<uint32, 4>>(copy, 0)));
}
