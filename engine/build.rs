fn main() -> std::io::Result<()> {
    strata_digest::emit(&["src/expert_cache"])
}
