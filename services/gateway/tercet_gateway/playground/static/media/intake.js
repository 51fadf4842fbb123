// Files that are pasted or dropped anywhere on the page. They go to the view that is showing.

const hasFiles = ({ dataTransfer }) => dataTransfer.types.includes("Files");

/** Calls `take` with the files. `view` has the class "dropping" while some are dragged over the page. */
export function onFiles(view, take) {
  const offer = (files) => view.offsetParent && take([...files]);
  const mark = (dropping) => view.classList.toggle("dropping", dropping);
  let entered = null; // a drag enters the next element before it leaves the last

  addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // A spreadsheet or a word processor puts a picture of the copied text beside that text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    offer(files);
  });
  addEventListener("dragenter", (event) => {
    entered = event.target;
    mark(hasFiles(event));
  });
  addEventListener("dragleave", (event) => event.target === entered && mark(false));
  // Left to itself, the browser would open the file in place of the page, and the conversation would be lost.
  addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    mark(false);
    if (!hasFiles(event)) return;
    event.preventDefault();
    offer(event.dataTransfer.files);
  });
}
