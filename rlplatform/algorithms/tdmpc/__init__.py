"""TD-MPC (Hansen et al., 2022) and its offline-to-online variant FOWM (Feng et al., 2023)."""
