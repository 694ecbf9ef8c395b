"""The tensor operations that decide speed, each behind one small interface."""
