//! Sends each word, and prints what comes back: `echo_client 127.0.0.1:7471 hello world`.

use ferroce::Connection;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next().ok_or("usage: echo_client ADDRESS WORD...")?;
    let connection = Connection::connect(address)?;
    for word in arguments {
        connection.send(word.as_bytes())?;
        let echo = connection.receive()?.ok_or("the server hung up")?;
        println!("{}", String::from_utf8_lossy(&echo));
    }
    Ok(connection.close()?)
}
