"""`rlplatform doctor`, which checks this machine and says what to mend."""
