// Q5_0: scale * (level - 16). The low nibbles are the first 16 weights.
struct Block {
    half scale;
    ushort fifth_bits[2];
    Bytes16 nibbles;
};

<% include "parts/in_order.metal" %>

<% include "parts/fifth_bits.metal" %>

METAL_FUNC Piece read_piece(const device uint8_t* row, uint index) {
    const Block block = ((const device Block*)row)[index];
    const uint4 nibbles = words_of(block.nibbles);
    Piece piece;
    piece.levels[0] = (nibbles & 0x0f0f0f0fu) | spread(block.fifth_bits[0]);
    piece.levels[1] = ((nibbles >> 4u) & 0x0f0f0f0fu) | spread(block.fifth_bits[1]);
    piece.scales = float2(float(block.scale));
    piece.offsets = -16.0f * piece.scales;
    return piece;
}
