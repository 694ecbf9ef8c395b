"""Our scheduler and algorithms over SGLang's ModelRunner. Nothing else imports sglang."""
