"""The machinery behind `solve` and `chain`: Hopf's formula for polyhedral initial data. Start at flow.py."""
