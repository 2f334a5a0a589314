"""The starter beside its rivals, on the sample's `val` rows."""
