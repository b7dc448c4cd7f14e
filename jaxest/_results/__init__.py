"""What users get back. These classes are thin: they hold labels and delegate the arithmetic."""
