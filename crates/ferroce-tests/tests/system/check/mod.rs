//! `ferroce check`: its rules, its reports, and its silence where there is no bug.

mod programs;
mod reports;
mod rules;

use std::fmt::Write;
use std::fs;
use std::sync::OnceLock;

use ferroce_tests::{Host, Job, Output, compile_c, repository, scratch_directory};
use serde_json::Value;

/// An example of `docs/rules.md`.
struct Example {
    rule: String,
    /// The first word under its heading.
    level: String,
    /// The line of the page that is marked `here`.
    line: u64,
}

/// The program that has both forms of each example, and the examples.
fn examples() -> &'static (String, Vec<Example>) {
    static EXAMPLES: OnceLock<(String, Vec<Example>)> = OnceLock::new();
    EXAMPLES.get_or_init(|| {
        let page = fs::read_to_string(repository().join("docs/rules.md")).unwrap();
        let lines: Vec<_> = page.lines().zip(1..).collect();
        let header = repository().join("crates/ferroce-tests/c/rules/examples.h");
        let (mut source, mut table) = (format!("#include {header:?}\n"), String::new());
        let mut examples = Vec::new();
        for section in lines.chunk_by(|_, (next, _)| !next.starts_with("### ")).skip(1) {
            let rule = section[0].0.trim_start_matches("### ");
            let block = section.split(|(line, _)| line.starts_with("```")).nth(1).unwrap();
            for (form, absent) in [("wrong", '+'), ("right", '-')] {
                let function = format!("{form}_{}", rule.replace('-', "_"));
                writeln!(source, "EXAMPLE {function}(void) {{").unwrap();
                for (line, number) in block.iter().filter(|(line, _)| !line.starts_with(absent)) {
                    writeln!(source, "#line {number} \"rules.md\"\n{}", &line[1..]).unwrap();
                }
                source += "}\n";
                write!(table, "{{ \"{form}-{rule}\", {function} }}, ").unwrap();
            }
            examples.push(Example {
                rule: rule.to_owned(),
                level: section[2].0.split('.').next().unwrap().to_lowercase(),
                line: block.iter().find(|(line, _)| line.ends_with("// here")).unwrap().1,
            });
        }
        source += "int main(int count, char **words) {\n(void)count;\n";
        writeln!(source, "return run_example((struct example[]){{ {table} }}, words); }}").unwrap();
        let file = scratch_directory().join("examples.c");
        fs::write(&file, source).unwrap();
        (compile_c(&file), examples)
    })
}

/// The command line of an example, such as `wrong-leak`.
fn example(host: &Host, name: &str) -> String {
    format!("{} {name} {}", examples().0, host.ipv4())
}

fn check<'a>(host: &'a Host, flags: &str, line: &str) -> Job<'a> {
    host.ferroce(format!("check {flags} -- {line}"))
}

/// The findings that `--json` printed.
fn findings(output: &Output) -> Vec<Value> {
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    report["findings"].as_array().unwrap().clone()
}
