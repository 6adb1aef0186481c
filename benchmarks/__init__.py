"""Speed and memory against the peers: pytest benchmarks/ --benchmark-only"""
