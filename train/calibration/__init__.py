"""What is fitted on the host beside the network: a fingerprint model, a temperature and conformal intervals."""
