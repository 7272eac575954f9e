"""What is particular to one training library. Each file is loaded only when its library is used."""
