from cute_vsum.plan.tuning import KIB, Card

CARDS = {
    card.arch: card
    for card in (
        Card("A100", 80, 108, 2048, 164 * KIB),
        Card("L4", 89, 58, 1536, 100 * KIB, slow_float64=True),
        Card("H100", 90, 132, 2048, 228 * KIB),
        Card("B200", 100, 148, 2048, 228 * KIB),
        Card("RTX 5090", 120, 170, 1536, 100 * KIB, slow_float64=True),
    )
}
