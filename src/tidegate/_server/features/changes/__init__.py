"""The one way that control data is changed."""
