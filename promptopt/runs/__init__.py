"""What a run stores, and the exports, tables and reports made from it."""
