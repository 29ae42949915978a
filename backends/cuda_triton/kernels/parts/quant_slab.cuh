// Blocks are only 2-byte aligned, so whole aligned chunks of 16 bytes are copied around them.
// An odd pitch puts eight rows in different banks.
constexpr int CHUNKS = (UNIT_BYTES + (ALIGNED ? 0 : 14) + 15) / 16, PITCH = CHUNKS | 1;

INLINE int units_in(int k) { return (k + 255u) / 256; }
INLINE int row_bytes(int k) { return (u32)k / BLOCK_WEIGHTS * BLOCK_BYTES; }

// Up to `most` rows from `top`, which is a multiple of 8 and so starts on a boundary.
struct Rows {
  int bytes, count;
  bool followed;  // By another row of the array.
  const uint8_t* first;
  INLINE Rows(const uint8_t* w, int n, int k, int top, int most)
      : bytes(row_bytes(k)), count(min(n - top, most)), followed(n - top > most),
        first(w + (long long)top * bytes) {}
  INLINE int start(int row, int unit) const { return row * bytes + unit * UNIT_BYTES; }
};

// One unit of each of HEIGHT rows. Blocks past a row's end are zeros; rows past the last are junk.
template <int HEIGHT> struct Slab {
  uint4 chunks[HEIGHT * PITCH];
  INLINE Unit unit(const Rows& rows, int row, int unit) const {
    return Bytes{(const uint8_t*)(chunks + row * PITCH), ALIGNED ? 0 : rows.start(row, unit) & 15};
  }
};

// A thread's part in filling slabs. Offsets cost more than copies, so they are worked out once.
template <int HEIGHT, int COPIERS> struct Copier {
  static constexpr int PASSES = (HEIGHT * PITCH - 1) / COPIERS + 1;
  int thread = threadIdx.x % COPIERS;
  u32 offsets[PASSES];

  static INLINE u32 offset(u32 place, int bytes) {
    return place / PITCH * bytes + 16 * min((int)(place % PITCH), CHUNKS - 1);
  }
  INLINE Copier(int k) {
    UNROLL for (int i = 0; i < PASSES; i++)
      offsets[i] = opaque(offset(thread + i * COPIERS, row_bytes(k)));
  }
  INLINE void fill(Slab<HEIGHT>& slab, const Rows& rows, int unit) const {
    const int along = unit * UNIT_BYTES, spare = rows.bytes - along - UNIT_BYTES;
    const int places = rows.count * PITCH;
    if (places <= 0) return;
    // The last chunk may reach into the next unit or row, which must then exist.
    if (ALIGNED || spare > 0 || spare == 0 && rows.followed) {
      const uint8_t* from = rows.first + (ALIGNED ? along : 0);
      // A short tile repeats its first chunk, which costs less than branching around copies.
      UNROLL for (int i = 0; i < PASSES; i++) {
        const u32 at = i * COPIERS < places - thread ? offsets[i] : 0;
        if ((i + 1) * COPIERS <= HEIGHT * PITCH || i * COPIERS + thread < HEIGHT * PITCH)
          copy_chunk(slab.chunks + thread + i * COPIERS,
                     from + (ALIGNED ? at : at + along & ~15));
      }
    } else {
      _Pragma("unroll 1") for (int place = thread; place < places; place += COPIERS) {
        const int row = place / PITCH, at = offset(place, rows.bytes) + along & ~15;
        const int bytes = min(max(rows.start(row + 1, 0) - at, 0), 16);
        copy_chunk(slab.chunks + place, rows.first + at, bytes);
      }
    }
  }
};
