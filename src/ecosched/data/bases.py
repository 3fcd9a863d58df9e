"""What an intensity counts. Figures on different bases are never spliced or ranked together."""

MARGINAL = "marginal"

WORDS = {
    "lifecycle": "life-cycle",
    "lifecycle-generation": "life-cycle, generation only",
    "direct": "direct",
    "direct-generation": "direct, generation only",
    "unstated": "basis not stated",
    # Neither service says what it counts, so each can be compared only with itself.
    "energinet-average": "Energinet's average",
    "energy-charts-average": "Energy-Charts' average",
    MARGINAL: "marginal",
}
