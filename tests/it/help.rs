use crate::sandbox::Sandbox;

#[test]
fn every_command_has_an_example_that_parses() {
    let repo = Sandbox::bare();
    let listed = |help: String| -> Vec<String> {
        let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        lines
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next().map(String::from))
            .filter(|name| !name.is_empty() && name != "help")
            .collect()
    };
    let mut commands = listed(repo.ok("--help").stdout);
    assert!(commands.len() >= 25);
    while let Some(command) = commands.pop() {
        let help = repo.ok(&format!("{command} --help")).stdout;
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  scruple ")).collect();
        assert!(examples.iter().any(|example| example.starts_with(&command)), "{command} has no example");
        // Outside a repository, an example that parses gets as far as looking for one.
        for example in
            examples.iter().filter(|_| !matches!(&*command, "init" | "tour" | "clone" | "job" | "completions" | "man"))
        {
            let line = format!("{} {example}", env!("CARGO_BIN_EXE_scruple"));
            Sandbox::finish(repo.command("sh").args(["-c", &line])).is(2, &["not in a git work tree"]);
        }
        commands.extend(listed(help).iter().map(|inner| format!("{command} {inner}")));
    }
}
