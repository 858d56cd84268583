"""The parts of tests/bench/diagnosis. docs/scoreboard.md has the method."""
