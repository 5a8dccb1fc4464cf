"""Many mixed runs, hostile ones among them, with no wrong answer, hang or leak."""
