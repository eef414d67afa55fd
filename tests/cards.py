from cute_vsum.plan.tuning import KIB, Card

# An A100, an L4, an H100, a B200 and an RTX 5090.
CARDS = {
    card.arch: card
    for card in (
        Card(80, 108, 2048, 164 * KIB),
        Card(89, 58, 1536, 100 * KIB),
        Card(90, 132, 2048, 228 * KIB),
        Card(100, 148, 2048, 228 * KIB),
        Card(120, 170, 1536, 100 * KIB),
    )
}
